// Writes shapes on lines: one label for each port that lines leave, in the gap below it.

import { groupBy } from "../collections";
import { portOffset } from "./dot";
import { type Band, curveOf, type Track } from "./lines";
import type { Item } from "./rows";
import type { MeasureText } from "./text";
import { wireLabel } from "./wiring";

export interface Label {
  readonly text: string;
  readonly x: number;
  readonly y: number;
  readonly width: number;
}

type Point = readonly [number, number];

const CLEAR = 6;
const HALF_HEIGHT = 6;
const SAMPLES = Array.from({ length: 25 }, (_, index) => index / 24);

function pointsOf(track: Track, step: number, bands: readonly Band[]): Point[] {
  const curve = curveOf(track, step, bands);
  const along = (axis: 0 | 1, t: number) =>
    curve.reduce(
      (sum, point, index) => sum + (index % 3 ? 3 : 1) * t ** index * (1 - t) ** (3 - index) * point[axis],
      0,
    );
  return SAMPLES.map((t) => [along(0, t), along(1, t)]);
}

/** Beside the line's middle, its start or its end, or failing those on it. */
function placesFor(text: string, width: number, own: readonly Point[], gap: Band): Label[] {
  const middle = (gap.top + gap.bottom) / 2 - 1;
  const at = (y: number) => (own.find((point) => point[1] >= y) ?? own.at(-1))?.[0] as number;
  const beside = [middle, gap.top + HALF_HEIGHT + 2, gap.bottom - HALF_HEIGHT - 2].flatMap((y) => {
    const xs = [at(y - HALF_HEIGHT), at(y + HALF_HEIGHT)];
    return [Math.max(...xs) + CLEAR, Math.min(...xs) - CLEAR - width].map((x) => ({ x, y }));
  });
  return [...beside, { x: at(middle) - width / 2, y: middle }].map(({ x, y }) => ({
    text,
    width,
    x: Math.round(x),
    y,
  }));
}

export function labelsOf(tracks: readonly Track[], bands: readonly Band[], measure: MeasureText): Label[] {
  const gaps = bands.map(() => ({ points: [] as Point[], labels: [] as Label[] }));
  for (const track of tracks) {
    track.stops.slice(0, -1).forEach(({ row }, step) => {
      gaps[row]?.points.push(...pointsOf(track, step, bands));
    });
  }
  const inner = tracks.filter(({ wire }) => wire.from.kind === "box");
  const ports = groupBy(inner, ({ wire: { from } }) => `${from.item}\t${from.port}`);
  for (const group of ports.values()) {
    const swing = ({ xs }: Track) => Math.abs((xs[1] as number) - (xs[0] as number));
    const track = group.reduce((best, other) => (swing(other) < swing(best) ? other : best));
    const source = track.stops[0] as Item;
    const text = wireLabel(group.flatMap(({ wire }) => wire.edges));
    const saidInside = portOffset(track, source, "out") !== undefined;
    if (!text || saidInside) continue;
    const { points, labels } = gaps[source.row] as (typeof gaps)[number];
    const gap = { top: (bands[source.row] as Band).bottom, bottom: (bands[source.row + 1] as Band).top };
    const apart = (a: Label, b: Label) =>
      a.x > b.x + b.width + CLEAR || b.x > a.x + a.width + CLEAR || Math.abs(a.y - b.y) >= 2 * HALF_HEIGHT;
    const covered = ({ x, y, width }: Label) =>
      points.filter((point) => point[0] > x - 3 && point[0] < x + width + 3 && Math.abs(point[1] - y) < HALF_HEIGHT)
        .length;
    const free = placesFor(text, measure(text, "small"), pointsOf(track, 0, bands), gap).filter((place) =>
      labels.every((other) => apart(place, other)),
    );
    if (free.length > 0) labels.push(free.reduce((best, place) => (covered(place) < covered(best) ? place : best)));
  }
  return gaps.flatMap(({ labels }) => labels);
}
