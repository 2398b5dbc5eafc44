// Draws routes: straight down through a row, and a curve from one row to the next.

import { clamp, groupBy, largest } from "../collections";
import { portOffset } from "./dot";
import type { Item, Route } from "./rows";
import type { Measure } from "./text";
import { type Side, type Wire, wireLabel } from "./wiring";

export interface Band {
  readonly top: number;
  readonly bottom: number;
}

export interface Line {
  readonly wire: Wire;
  readonly path: string;
  /** Where across it begins. */
  readonly x: number;
  /** Empty where the line goes on across a border. */
  readonly arrow: string;
  /** What it joins. An open box's port has the same name inside the box and outside. */
  readonly joins: readonly [string, string];
}

export interface Label {
  readonly text: string;
  readonly x: number;
  readonly y: number;
  readonly width: number;
}

/** A route with its position across each of its stops. */
export interface Track extends Route {
  readonly xs: number[];
}

const SPACING = 12;
const ARROW = 6;
const STRAIGHT = 3;

/** Spreads the lines over one side of each box, each as near as it can be to where it goes. */
function attach(tracks: readonly Track[], side: Side): void {
  const [here, next] = side === "out" ? [0, 1] : [-1, -2];
  for (const [box, all] of groupBy(tracks, (track) => track.stops.at(here) as Item)) {
    if (box.kind === "border") continue;
    const free = all.filter((track) => portOffset(track, box, side) === undefined);
    const shared = groupBy(free, (track) =>
      side === "out" && !track.reversed ? track.wire.from.port : track.xs.at(next),
    );
    const aim = (group: Track[]) => group.reduce((sum, { xs }) => sum + (xs.at(next) as number), 0) / group.length;
    const groups = [...shared.values()].sort((a, b) => aim(a) - aim(b));
    const reach = Math.max(0, box.width / 2 - (box.kind === "tag" ? 9 : 12));
    const spacing = Math.min(SPACING, (2 * reach) / Math.max(1, groups.length - 1));
    let low = box.x - reach;
    groups.forEach((group, index) => {
      const wish = side === "out" && groups.length === 1 && !box.ports ? box.x : aim(group);
      const x = clamp(wish, low, box.x + reach - spacing * (groups.length - 1 - index));
      low = x + spacing;
      for (const { xs } of group) xs[side === "out" ? 0 : xs.length - 1] = Math.round(x);
    });
  }
}

export function tracksOf(routes: readonly Route[]): Track[] {
  const tracks = routes.map((route) => {
    const xs = route.stops.map((stop, index) => {
      const offset = portOffset(route, stop, index === 0 ? "out" : "in");
      return offset === undefined ? stop.x : stop.x - stop.width / 2 + offset;
    });
    return { ...route, xs };
  });
  attach(tracks, "out");
  attach(tracks, "in");
  return tracks;
}

/** The top and bottom of each row. A gap grows with the widest swing across it, so that curves stay gentle. */
export function bandsOf(rows: readonly Item[][], tracks: readonly Track[], start: number): Band[] {
  const swings = rows.map(() => 0);
  for (const { stops, xs } of tracks) {
    stops.slice(1).forEach(({ row }, step) => {
      swings[row] = Math.max(swings[row] ?? 0, Math.abs((xs[step + 1] as number) - (xs[step] as number)));
    });
  }
  const slight = (row?: Item[]) => row?.every(({ kind }) => kind !== "box");
  let bottom = start;
  return rows.map((row, index) => {
    const gap = slight(rows[index - 1]) ? 16 : row[0]?.kind === "border" ? 22 : 28;
    const top = index === 0 ? start : bottom + gap + Math.round(Math.min(36, (swings[index] ?? 0) / 9));
    bottom = top + largest(row.map(({ height }) => height));
    return { top, bottom };
  });
}

/** A tag sits at the foot of its row when it feeds the box below. */
export function topOf(one: Item, band: Band, feeds: boolean): number {
  return one.kind === "tag" && feeds ? band.bottom - one.height : band.top;
}

export function draw(track: Track, bands: readonly Band[], height: number): Omit<Line, "joins"> {
  const { wire, reversed, stops, xs } = track;
  const band = (one: Item) => bands[one.row] as Band;
  const [first, last] = [stops[0] as Item, stops.at(-1) as Item];
  const goesOn = last.kind === "border" || portOffset(track, last, "in") !== undefined;
  const start = first.kind === "border" ? 0 : topOf(first, band(first), true) + first.height;
  const end = last.kind === "border" ? height : band(last).top;
  let path = `M${xs[0]} ${start}`;
  for (let step = 1; step < stops.length; step++) {
    const [x0, x1] = [xs[step - 1] as number, xs[step] as number];
    if (x0 === x1) continue;
    const y0 = band(stops[step - 1] as Item).bottom;
    const y1 = band(stops[step] as Item).top - (step === stops.length - 1 && !goesOn ? ARROW : 0);
    const bend = (y1 - y0) * (Math.abs(x1 - x0) < STRAIGHT ? 0.5 : 0.75);
    path += `V${y0}C${x0} ${y0 + bend} ${x1} ${y1 - bend} ${x1} ${y1}`;
  }
  const head = (x: number | undefined, y: number, back: number) => `M${x} ${y}l-3.2 ${back}h6.4z`;
  const arrow = reversed ? head(xs[0], start, ARROW) : goesOn ? "" : head(xs.at(-1), end, -ARROW);
  return { wire, x: xs[0] as number, path: `${path}V${arrow && !reversed ? end - 2 : end}`, arrow };
}

/** One label for each port that lines leave, in the gap below it, wherever it covers no other label. */
export function labelsOf(tracks: readonly Track[], bands: readonly Band[], measure: Measure): Label[] {
  const inner = tracks.filter(({ wire }) => wire.from.kind === "box");
  const taken: Label[][] = bands.map(() => []);
  for (const group of groupBy(inner, ({ wire }) => `${wire.from.item}\t${wire.from.port}`).values()) {
    const swing = ({ xs }: Track) => Math.abs((xs[1] as number) - (xs[0] as number));
    const track = group.reduce((best, other) => (swing(other) < swing(best) ? other : best));
    const source = track.stops[0] as Item;
    const text = wireLabel(group.flatMap(({ wire }) => wire.edges));
    const saidInside = portOffset(track, source, "out") !== undefined;
    if (!text || saidInside) continue;
    const width = measure(text, "small");
    const middle = ((track.xs[0] as number) + (track.xs[1] as number)) / 2;
    const forksRight = group.some(({ xs }) => (xs[1] as number) > middle + STRAIGHT && swing(track) < SPACING);
    const sides = [middle + 7, middle - 7 - width];
    const places = swing(track) > 3 * SPACING ? [middle - width / 2, ...sides] : forksRight ? sides.reverse() : sides;
    const row = taken[source.row] as Label[];
    const x = places.find((left) =>
      row.every((other) => left > other.x + other.width + 4 || other.x > left + width + 4),
    );
    const y = ((bands[source.row] as Band).bottom + (bands[source.row + 1] as Band).top) / 2 - 1;
    if (x !== undefined) row.push({ text, x, y, width });
  }
  return taken.flat();
}
