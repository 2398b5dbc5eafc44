// Asks Graphviz for the order of the items in each row, and for their x coordinates.
//
// Graphviz sees widths and generated ids only. So users' text cannot reach it, and equal structures give equal DOT.

import { distinct } from "../collections";
import type { Item, Route } from "./rows";
import type { Side } from "./wiring";

/** Takes DOT, and gives Graphviz's `plain` output. */
export type RunDot = (dot: string) => Promise<string>;

const POINTS = 72;
const KINK = 4;
const QUICK_ABOVE = 400;
/** The widest cell that Graphviz accepts. */
const WIDEST = 65535;

/** How far from its left side a route meets an open box, if it does so at a port. */
export function portOffset({ wire, reversed }: Route, at: Item, side: Side): number | undefined {
  return reversed ? undefined : at.ports?.[side].get(side === "in" ? wire.to.port : wire.from.port);
}

/** The x coordinate at which a route meets an item: at a port, or else at the item's centre. */
export function across(route: Route, at: Item, side: Side): number {
  return at.x + (portOffset(route, at, side) ?? at.width / 2) - at.width / 2;
}

/** A table of empty cells is the only way to give a Graphviz node ports at chosen places. */
function shape({ width, ports }: Item): string {
  const offsets = distinct([...(ports?.in.values() ?? []), ...(ports?.out.values() ?? [])].map(Math.round));
  if (offsets.length === 0 || width > WIDEST) return `width=${(width / POINTS).toFixed(3)}`;
  const cell = (size: number, port = "") =>
    size > 0 ? `<td width="${size}" height="20" fixedsize="true"${port}></td>` : "";
  let reached = 0;
  const cells = offsets
    .sort((a, b) => a - b)
    .map((offset) => {
      const before = cell(offset - reached);
      reached = offset + 1;
      return before + cell(1, ` port="x${offset}"`);
    });
  const row = cells.join("") + cell(Math.round(width) - reached);
  return `shape=plain fixedsize=false label=<<table border="0" cellspacing="0" cellpadding="0"><tr>${row}</tr></table>>`;
}

/** An edge's weight, by which Graphviz keeps it straight. Long lines matter most, and then the main path. */
function weight({ wire }: Route, upper: Item, lower: Item): number {
  const kinds = [upper.kind, lower.kind];
  if (kinds.every((kind) => kind === "lane")) return 12;
  return kinds.includes("lane") || kinds.includes("tag") || wire.edges[0]?.kind === "saved" ? 1 : upper.feeds ? 3 : 4;
}

function toDot(rows: readonly Item[][], routes: readonly Route[]): string {
  const names = new Map(rows.flat().map((one, index) => [one, `n${index}`]));
  const joined = new Set<number>();
  const edges = routes.flatMap((route) =>
    route.stops.slice(1).map((lower, step) => {
      const upper = route.stops[step] as Item;
      const end = (at: Item, side: Side) => {
        const offset = at.width > WIDEST ? undefined : portOffset(route, at, side);
        return offset === undefined ? names.get(at) : `${names.get(at)}:x${Math.round(offset)}`;
      };
      joined.add(lower.row);
      return `${end(upper, "out")}->${end(lower, "in")}[weight=${weight(route, upper, lower)}]`;
    }),
  );
  const firsts = rows.map((row) => names.get(row[0] as Item));
  return [
    `digraph{splines=none nodesep=0.25 ${names.size > QUICK_ABOVE ? "nslimit=4 mclimit=0.3" : ""}`,
    'node[shape=box label="" fixedsize=true height=0.28]',
    ...rows.map((row) => `{rank=same ${row.map((one) => `${names.get(one)}[${shape(one)}]`).join(" ")}}`),
    ...distinct(edges),
    ...firsts.flatMap((name, row) => (row === 0 || joined.has(row) ? [] : `${firsts[row - 1]}->${name}`)),
    "}",
  ].join("\n");
}

/** Sets each item's `x`. */
export async function spread(rows: readonly Item[][], routes: readonly Route[], run: RunDot): Promise<void> {
  const items = rows.flat();
  if (items.length < 2) return;
  for (const [, index, x] of (await run(toDot(rows, routes))).matchAll(/^node n(\d+) (\S+)/gm)) {
    (items[Number(index)] as Item).x = Math.round(Number(x) * POINTS);
  }
  straighten(routes);
}

/** Rounding leaves kinks of a pixel or two in lines that Graphviz made straight. */
function straighten(routes: readonly Route[]): void {
  const steps = routes.flatMap((route) => route.stops.slice(1).map((lower, step) => ({ route, lower, step })));
  const settled = new Set<Item>();
  for (const { route, lower, step } of steps.sort((a, b) => a.lower.row - b.lower.row)) {
    const kink = across(route, route.stops[step] as Item, "out") - across(route, lower, "in");
    if (Math.abs(kink) > KINK || settled.has(lower)) continue;
    lower.x += kink;
    settled.add(lower);
  }
}
