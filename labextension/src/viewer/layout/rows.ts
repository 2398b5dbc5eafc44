// Puts a level's items in rows. An item is a box, a tag that names a tensor in place of a long line, a port on the
// level's border, or a lane: a slot that is kept free for a line that passes through the row.

import { groupBy, largest, least } from "../collections";
import type { End, Side, Wire } from "./wiring";

export interface Item {
  readonly id: string;
  readonly kind: End["kind"] | "lane";
  readonly width: number;
  readonly height: number;
  /** For an open box, how far each port is from its left side. */
  readonly ports?: Record<Side, ReadonlyMap<string, number>>;
  row: number;
  /** Whether lines leave it and none arrives. Such an item is drawn at the bottom of its row, near its readers. */
  feeds?: boolean;
  /** Its centre. */
  x: number;
}

/** The items that a wire passes, from top to bottom. A wire that closes a cycle points upwards, and is `reversed`. */
export interface Route {
  readonly wire: Wire;
  readonly reversed: boolean;
  readonly stops: readonly Item[];
}

const MOST_IN_A_ROW = 4;

export function item(id: string, kind: Item["kind"], width: number, height: number, ports?: Item["ports"]): Item {
  return { id, kind, width, height, ports, row: 0, x: 0 };
}

type Pair = readonly [Item, Item];

/** Sources before their targets. A cycle is broken at the item that ran first. */
function sorted(items: readonly Item[], pairs: readonly Pair[]): Item[] {
  const waiting = new Map(items.map((one) => [one, 0]));
  for (const [, target] of pairs) waiting.set(target, (waiting.get(target) ?? 0) + 1);
  const leaving = groupBy(pairs, ([source]) => source);
  const order: Item[] = [];
  while (waiting.size > 0) {
    const next = (items.find((one) => waiting.get(one) === 0) ?? waiting.keys().next().value) as Item;
    waiting.delete(next);
    order.push(next);
    for (const [, target] of leaving.get(next) ?? []) {
      if (waiting.has(target)) waiting.set(target, (waiting.get(target) as number) - 1);
    }
  }
  return order;
}

function assignRows(order: readonly Item[], pairs: readonly Pair[]): void {
  const above = groupBy(pairs, ([, lower]) => lower);
  const below = groupBy(pairs, ([upper]) => upper);
  const filled: number[] = [];
  const full = (row: number) => (filled[row] ?? 0) >= MOST_IN_A_ROW;
  const occupy = (one: Item, change: number) => {
    if (one.kind === "box") filled[one.row] = (filled[one.row] ?? 0) + change;
  };
  for (const one of order) one.feeds = one.kind !== "border" && below.has(one) && !above.has(one);
  const anchored = new Set(order.filter((one) => one.kind === "border"));
  const inner = order.filter((one) => one.kind !== "border");
  inner.forEach((one, index) => {
    const sources = (above.get(one) ?? []).map(([upper]) => upper);
    const alone = sources.length === 0 && !below.has(one);
    one.row =
      1 +
      largest(
        sources.map(({ row }) => row),
        alone ? (inner[index - 1]?.row ?? 1) - 1 : 0,
      );
    while (one.kind === "box" && full(one.row)) one.row++;
    occupy(one, 1);
    if (sources.some((source) => anchored.has(source))) anchored.add(one);
  });
  const last =
    1 +
    largest(
      inner.map(({ row }) => row),
      0,
    );
  for (const one of order) if (one.kind === "border" && above.has(one)) one.row = last;
  // An item that does not depend on the level's inputs, such as a weight's transpose, goes just above its first use.
  for (const one of inner.filter((other) => !anchored.has(other) && below.has(other)).reverse()) {
    occupy(one, -1);
    let row = least((below.get(one) ?? []).map(([, lower]) => lower.row)) - 1;
    while (one.kind === "box" && row > one.row && full(row)) row--;
    one.row = row;
    occupy(one, 1);
  }
}

/** Names each wire's lane. Wires that leave the same port, or else reach the same place, share a lane and overlap. */
function lanes(wires: readonly Wire[], items: ReadonlyMap<string, Item>): (wire: Wire) => string {
  const start = ({ from }: Wire) => `from\t${from.item}\t${from.port}`;
  const finish = ({ to, edges }: Wire) =>
    [to.item, items.get(to.item)?.ports?.in.has(to.port) && to.port, edges[0]?.kind].join("\t");
  const [starts, finishes] = [groupBy(wires, start), groupBy(wires, finish)];
  return (wire) => {
    const [leaving = 0, arriving = 0] = [starts.get(start(wire))?.length, finishes.get(finish(wire))?.length];
    return arriving > leaving && (wire.to.kind === "border" || arriving > MOST_IN_A_ROW) ? finish(wire) : start(wire);
  };
}

export function arrange(items: readonly Item[], wires: readonly Wire[]): { rows: Item[][]; routes: Route[] } {
  const byId = new Map(items.map((one) => [one.id, one]));
  const ends = wires.map(({ from, to }) => [byId.get(from.item), byId.get(to.item)] as Pair);
  const order = sorted(items, ends);
  const place = new Map(order.map((one, index) => [one, index]));
  const pairs = ends.map(([a, b]): Pair => ((place.get(a) ?? 0) < (place.get(b) ?? 0) ? [a, b] : [b, a]));
  assignRows(order, pairs);

  const rows = [...groupBy(items, ({ row }) => row)].sort(([a], [b]) => a - b).map(([, row]) => row);
  for (const [index, row] of rows.entries()) for (const one of row) one.row = index;
  const laneOf = lanes(wires, byId);
  const slot = (id: string, row: number) => {
    if (!byId.has(id)) {
      byId.set(id, { ...item(id, "lane", 1, 0), row });
      rows[row]?.push(byId.get(id) as Item);
    }
    return byId.get(id) as Item;
  };
  const routes = wires.map((wire, index): Route => {
    const [upper, lower] = pairs[index] as Pair;
    const reversed = upper.id !== wire.from.item;
    const lane = reversed ? `back\t${index}` : laneOf(wire);
    const passed = Array.from({ length: lower.row - upper.row - 1 }, (_, step) => upper.row + step + 1);
    return { wire, reversed, stops: [upper, ...passed.map((row) => slot(`${lane}\t${row}`, row)), lower] };
  });
  return { rows, routes };
}
