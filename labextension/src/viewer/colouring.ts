// The ways to colour boxes. Each gives a box a note too, because colour never carries a meaning alone.

import { distinct, largest, least } from "./collections";
import * as format from "./format";
import { measures } from "./measures";
import { type Node, type Overlay, PICTURE } from "./wire";

interface Paint {
  readonly colour: string;
  /** The same colour in an exported picture, which has no theme. */
  readonly fill: string;
  readonly note: string;
  /** A short mark to show in place of the note, if nearly all boxes would have the same note. */
  readonly sign?: string;
}

export interface Colouring {
  readonly title: string;
  readonly paint: (node: Node) => Paint | undefined;
  readonly legend: readonly Paint[];
  /** Whether the legend's entries are the ends of a scale. */
  readonly continuous: boolean;
}

interface Metric {
  readonly title: string;
  readonly read: (node: Node) => number | string | null | undefined;
  readonly show?: (value: number) => string;
  /** The flag, such as `--time`, that a trace must be recorded with to have this colouring. */
  readonly needs?: string;
}

const { HEAT, HUES } = PICTURE;
type Hue = keyof typeof HUES;

const GRADIENTS = { flows: "gradient flows", cut: "gradient cut", none: null };
const NAMED_COLOURS = new Map<string, Hue>([
  [GRADIENTS.flows, "green"],
  [GRADIENTS.cut, "red"],
  ...Object.entries(PICTURE.DIFFERENCE_HUES),
]);
const SIGNS: ReadonlyMap<string, string> = new Map([
  [GRADIENTS.flows, "∇"],
  [GRADIENTS.cut, "cut"],
]);
const CATEGORIES = Object.keys(HUES) as Hue[];
const MOST_LEGEND_ENTRIES = 8;

export const METRICS: Readonly<Record<string, Metric>> = {
  ...Object.fromEntries(measures.map((measure) => [measure.name, measure])),
  parameters: { title: "Parameters", read: (node) => node.parameters, show: format.count },
  gradient: { title: "Gradient flow", read: (node) => GRADIENTS[node.gradient ?? "none"] },
  graph: { title: "Compiled graph", read: (node) => node.graph, needs: "--compile" },
  dtype: { title: "Dtype", read: (node) => node.dtype },
  device: { title: "Device", read: (node) => node.device },
};

/** "graph 2" comes before "graph 10". */
const padded = (name: string) => name.replace(/\d+/g, (digits) => digits.padStart(9, "0"));
const inNaturalOrder = (a: string, b: string) => (padded(a) < padded(b) ? -1 : 1);

/** A colour made pale enough, or in a dark theme dark enough, to write on. */
const tint = (hue: Hue) => `color-mix(in srgb, var(--tx-${hue}) 30%, var(--tx-ground))`;

/** A colour from 0 (faint) to 1 (strong). */
const heat = (share: number) => `color-mix(in oklab, var(--tx-hot) ${Math.round(100 * share)}%, var(--tx-cool))`;

function scale({ title, read, show }: Metric, values: readonly number[]): Colouring {
  // An amount is measured from zero, and a box that has none of it is left plain. The user's numbers may be anything.
  const [low, high, text] = [show ? 0 : least(values), largest(values), show ?? format.number];
  const paintOf = (value: number) => {
    const share = high > low ? Math.min(1, Math.max(0, (value - low) / (high - low))) : 1;
    // One box often has most of an amount, and on a linear scale all the others would look alike.
    const strength = show ? Math.sqrt(share) : share;
    return {
      colour: heat(strength),
      fill: HEAT[Math.round(strength * (HEAT.length - 1))] as string,
      note: text(value),
    };
  };
  const paint = (node: Node) => {
    const value = read(node);
    return typeof value === "number" && (value !== 0 || !show) ? paintOf(value) : undefined;
  };
  return { title, paint, legend: high > 0 || !show ? [paintOf(low), paintOf(high)] : [], continuous: true };
}

function categories({ title, read }: Metric, names: readonly string[]): Colouring {
  const paints = new Map(
    names.map((note, index) => {
      const hue = NAMED_COLOURS.get(note) ?? (CATEGORIES[index % CATEGORIES.length] as Hue);
      return [note, { colour: tint(hue), fill: HUES[hue], note: format.clipped(note, 24), sign: SIGNS.get(note) }];
    }),
  );
  const legend = [...paints.values()].slice(0, MOST_LEGEND_ENTRIES);
  return { title, paint: (node) => paints.get(String(read(node))), legend, continuous: false };
}

/** A scale spans the `closed` boxes on screen; categories come from all `known` boxes, so they keep their colours. */
export function colouringOf(
  name: string,
  overlay: Overlay | null,
  closed: readonly Node[],
  known: Iterable<Node>,
): Colouring | null {
  const own = overlay && {
    title: overlay.title,
    read: ({ key }: Node) => (Object.hasOwn(overlay.values, key) ? overlay.values[key] : null),
  };
  const metric = name === "overlay" ? own : METRICS[name];
  if (!metric) return null;
  const numbers = closed.map(metric.read).filter((value) => typeof value === "number");
  if (numbers.length > 0) return scale(metric, numbers);
  const names = [...known].map(metric.read).filter((value) => typeof value === "string");
  return categories(metric, distinct(names).sort(inNaturalOrder));
}
