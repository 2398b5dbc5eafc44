// Draws routes: straight down through a row, and a curve from one row to the next.

import { clamp, groupBy, largest } from "../collections";
import { across, portOffset } from "./dot";
import type { Item, Route } from "./rows";
import type { Side, Wire } from "./wiring";

export interface Band {
  readonly top: number;
  readonly bottom: number;
}

export interface Line {
  readonly wire: Wire;
  readonly path: string;
  /** The x coordinate of the line's start. */
  readonly x: number;
  /** The arrowhead's path. It is empty if the line continues across an open box's border. */
  readonly arrow: string;
  /** The names of the two items or ports that the line joins. An open box's port has the same name inside the box and outside. */
  readonly joins: readonly [string, string];
}

/** A route with its x coordinate at each of its stops. */
export interface Track extends Route {
  readonly xs: number[];
}

const SPACING = 12;
const ARROW = 6;

/** Spreads the lines' ends along the top or bottom of each box, each end as near as possible to the line's next stop. */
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
    const reach = Math.max(0, box.width / 2 - 9);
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
    const xs = route.stops.map((stop, index) => across(route, stop, index === 0 ? "out" : "in"));
    return { ...route, xs };
  });
  attach(tracks, "out");
  attach(tracks, "in");
  return tracks;
}

/** The top and bottom of each row. A gap is taller if a line moves far sideways in it, to keep curves gentle. */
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
    const gap = slight(rows[index - 1]) ? 16 : row[0]?.kind === "border" ? 22 : 26;
    const top = index === 0 ? start : bottom + gap + Math.round(Math.min(36, (swings[index] ?? 0) / 9));
    bottom = top + largest(row.map(({ height }) => height));
    return { top, bottom };
  });
}

export function topOf(one: Item, band: Band): number {
  return one.feeds ? band.bottom - one.height : band.top;
}

/** The four control points of the curve below one of a track's stops. */
export function curveOf({ stops, xs }: Track, step: number, bands: readonly Band[]): Array<readonly [number, number]> {
  const [x0, x1, upper, lower] = [
    xs[step] as number,
    xs[step + 1] as number,
    stops[step] as Item,
    stops[step + 1] as Item,
  ];
  const y0 = (bands[upper.row] as Band).bottom;
  const y1 = (bands[lower.row] as Band).top - (lower.kind === "box" && !lower.ports ? ARROW : 0);
  const bend = (y1 - y0) * 0.75;
  return [
    [x0, y0],
    [x0, y0 + bend],
    [x1, y1 - bend],
    [x1, y1],
  ];
}

export function draw(track: Track, bands: readonly Band[], height: number): Omit<Line, "joins"> {
  const { wire, reversed, stops, xs } = track;
  const [first, last] = [stops[0] as Item, stops.at(-1) as Item];
  const goesOn = last.kind === "border" || portOffset(track, last, "in") !== undefined;
  const start = first.kind === "border" ? 0 : topOf(first, bands[first.row] as Band) + first.height;
  const end = last.kind === "border" ? height : (bands[last.row] as Band).top;
  const curves = stops.slice(1).map((_, step) => {
    const [from, ...rest] = curveOf(track, step, bands);
    return xs[step] === xs[step + 1] ? "" : `V${from?.[1]}C${rest.flat().join(" ")}`;
  });
  const head = (x: number | undefined, y: number, back: number) => `M${x} ${y}l-3.2 ${back}h6.4z`;
  const arrow = reversed ? head(xs[0], start, ARROW) : goesOn ? "" : head(xs.at(-1), end, -ARROW);
  const path = `M${xs[0]} ${start}${curves.join("")}V${arrow && !reversed ? end - 2 : end}`;
  return { wire, x: xs[0] as number, path, arrow };
}
