// Which rows of a long table are on screen.

import { useRef, useState } from "preact/hooks";
import { clamp } from "../collections";
import { useSize } from "../hooks";

/** A row's height in pixels, as in tables.css. */
const ROW = 26;
/** Browsers refuse much taller elements, so beyond this a pixel of scrolling is more than a pixel of rows. */
const TALLEST = 8_000_000;

export function useScrolling(total: number) {
  const scroller = useRef<HTMLDivElement>(null);
  const [top, setTop] = useState(0);
  const { height } = useSize(scroller);
  const fitting = Math.max(1, Math.floor(height / ROW) - 1);
  const pitch = Math.min(ROW, TALLEST / Math.max(1, total));
  const first = clamp(Math.floor(top / pitch), 0, Math.max(0, total - fitting));
  return {
    scroller,
    first,
    fitting,
    rows: Array.from({ length: clamp(total - first, 0, fitting + 2) }, (_, index) => first + index),
    /** The height that the table pretends to have, if it scrolls, and how far down its drawn rows go. */
    length: total > fitting ? (total - fitting) * pitch + (fitting + 2) * ROW : undefined,
    offset: first * pitch,
    onScroll: () => setTop(scroller.current?.scrollTop ?? 0),
    show(row: number) {
      const start = clamp(first, row - fitting + 1, row);
      if (start !== first) scroller.current?.scrollTo({ top: Math.ceil(start * pitch) });
    },
  };
}
