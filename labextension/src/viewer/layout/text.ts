// What is written on a box, and how much room that takes.

import { clipped } from "../format";
import type { Node } from "../wire";

export const FONTS = { strong: "600 12.5px", plain: "400 12.5px", caption: "400 11.5px", small: "400 10.5px" };
export const FAMILY = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif';
export type Font = keyof typeof FONTS;
export type Measure = (text: string, font: Font) => number;

export const BOX_HEIGHT = 30;
export const TAG_HEIGHT = 18;
export const TOGGLE_WIDTH = 24;
export const STEPPER_WIDTH = 128;
const MARGIN = 12;
const SPACE = 7;
/** Room for a line into the middle and one beside it. */
const NARROWEST = 44;

/** A box's words, each with its distance from the left side. */
export interface Title {
  readonly words: ReadonlyArray<{ text: string; x: number; font: Font; part: "label" | "times" | "caption" }>;
  readonly width: number;
}

export function titleOf(node: Node, measure: Measure): Title {
  const quiet = ["op", "call", "plumbing", "gap"].includes(node.kind);
  const times = (node.kind === "repeat" && /×\s?[\d,]+$/.exec(node.label)?.[0]) || "";
  const name = node.label.slice(0, node.label.length - times.length).trim();
  const parts = [
    { part: "label", text: clipped(name, 44), font: quiet ? "plain" : "strong" },
    { part: "times", text: times, font: "strong" },
    { part: "caption", text: clipped(node.caption ?? "", 36), font: "caption" },
  ] as const;
  let x = node.children ? TOGGLE_WIDTH : MARGIN;
  const words = parts
    .filter(({ text }) => text)
    .map((word) => {
      const placed = { ...word, x };
      x += measure(word.text, word.font) + SPACE;
      return placed;
    });
  // An even width keeps a centred box on whole pixels.
  const width = 2 * Math.ceil((x - SPACE + MARGIN) / 2);
  const slack = Math.max(0, NARROWEST - width);
  return { words: words.map((word) => ({ ...word, x: word.x + slack / 2 })), width: width + slack };
}

export function canvasMeasure(): Measure {
  const context = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
  const known = new Map<string, number>();
  return (text, font) => {
    const id = `${font} ${text}`;
    if (!known.has(id)) {
      context.font = `${FONTS[font]} ${FAMILY}`;
      known.set(id, Math.ceil(context.measureText(text).width));
    }
    return known.get(id) as number;
  };
}
