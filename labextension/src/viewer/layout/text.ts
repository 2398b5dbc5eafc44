// What is written on a box, and how much room that takes.

import { amount, clipped, count } from "../format";
import { type Node, PICTURE } from "../wire";

/** As in the style sheets. */
const FONTS = { strong: "600 12.5px", plain: "400 12.5px", caption: "400 11.5px", small: "400 10.5px" };
const FAMILY = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif';
type Font = keyof typeof FONTS;
export type MeasureText = (text: string, font: Font) => number;

export const BOX_HEIGHT = 30;
export const TAG_HEIGHT = 18;
export const TOGGLE_WIDTH = 24;
export const STEPPER_WIDTH = 128;
const MARGIN = 12;
const SPACE = 7;
/** Room for a line into the middle and one beside it. */
const NARROWEST = 44;
const MOST_REMEMBERED = 20_000;

/** A box's words, each with its distance from the left side. */
export interface Title {
  readonly words: ReadonlyArray<{ text: string; x: number; font: Font; part: "label" | "times" | "caption" }>;
  readonly width: number;
}

/** A text for each of `PICTURE.LABELS`. It is empty if that was not asked for, or if the box has none. */
export function notesOf({ settings, parameters, flops }: Node, labels: readonly string[]): string[] {
  const known = {
    settings,
    parameters: parameters && `${count(parameters)} params`,
    flops: flops && amount(flops, "flops"),
  };
  return PICTURE.LABELS.map((name) => (labels.includes(name) && known[name]) || "");
}

export function titleOf(node: Node, widthOf: MeasureText, labels: readonly string[] = []): Title {
  const caption = [clipped(node.caption ?? "", 36), ...notesOf(node, labels)].filter(Boolean).join(" · ");
  const quiet = ["op", "call", "plumbing", "gap"].includes(node.kind);
  const times = (node.kind === "repeat" && /×\s?[\d,]+$/.exec(node.label)?.[0]) || "";
  const name = node.label.slice(0, node.label.length - times.length).trim();
  const parts = [
    { part: "label", text: clipped(name, 44), font: quiet ? "plain" : "strong" },
    { part: "times", text: times, font: "strong" },
    { part: "caption", text: caption, font: "caption" },
  ] as const;
  let x = node.children ? TOGGLE_WIDTH : MARGIN;
  const words = parts
    .filter(({ text }) => text)
    .map((word) => {
      const placed = { ...word, x };
      x += widthOf(word.text, word.font) + SPACE;
      return placed;
    });
  // An even width keeps a centred box on whole pixels.
  const width = 2 * Math.ceil((x - SPACE + MARGIN) / 2);
  const slack = Math.max(0, NARROWEST - width);
  return { words: words.map((word) => ({ ...word, x: word.x + slack / 2 })), width: width + slack };
}

let context: OffscreenCanvasRenderingContext2D | undefined;
const widths = new Map<string, number>();

export const measure: MeasureText = (text, font) => {
  const id = `${font} ${text}`;
  if (!widths.has(id)) {
    if (widths.size > MOST_REMEMBERED) widths.clear();
    context ??= new OffscreenCanvas(1, 1).getContext("2d") as OffscreenCanvasRenderingContext2D;
    context.font = `${FONTS[font]} ${FAMILY}`;
    widths.set(id, Math.ceil(context.measureText(text).width));
  }
  return widths.get(id) as number;
};
