// The graph's keyboard.

import type { Controller } from "../controller";
import type { Camera } from "./camera";

const PAN = 80;

/** The keys, as the help lists them. */
export const SHORTCUTS: ReadonlyArray<readonly [string, string]> = [
  ["↑ ↓", "previous or next box"],
  ["→ ←", "open and go in, close and go out"],
  ["Enter", "open or close"],
  ["[ ] a", "previous, next or all members of a repeat"],
  ["u d", "all that is upstream or downstream"],
  ["b", "to the backward box, and back"],
  ["/", "search"],
  ["+ − f", "zoom in, zoom out, fit"],
  ["h", "back to the first view"],
  ["Shift+arrows", "pan"],
  ["Esc", "clear the selection, then leave the graph"],
];

function walk(view: Controller, by: number): void {
  const keys = [...(view.scene?.boxes.keys() ?? [])];
  const at = keys.indexOf(view.state.selection ?? "");
  const key = at < 0 ? keys[0] : keys[at + by];
  if (key) view.goTo(key);
}

async function cross(view: Controller, key: string): Promise<void> {
  const { counterpart } = await view.source.describe(key);
  if (counterpart) await view.goTo(counterpart.key);
}

function onSelection(view: Controller, key: string): Record<string, () => unknown> {
  const box = view.scene?.boxes.get(key);
  const around = view.source.around(key);
  const repeat = [...around, box?.node].findLast((node) => node?.kind === "repeat")?.key;
  return {
    Enter: () => view.toggle(key),
    " ": () => view.toggle(key),
    ArrowRight: () => (box?.inside ? walk(view, 1) : view.toggle(key)),
    ArrowLeft: () => (box?.inside ? view.toggle(key) : view.goTo(around.at(-1)?.key ?? key)),
    "[": () => repeat && view.step(repeat, -1),
    "]": () => repeat && view.step(repeat, 1),
    a: () => repeat && view.unfold(repeat),
    u: () => view.follow(key, "upstream"),
    d: () => view.follow(key, "downstream"),
    b: () => cross(view, key).catch(view.report),
    Escape: () => view.select(null),
  };
}

export function actionFor(event: KeyboardEvent, view: Controller, camera: Camera): (() => unknown) | undefined {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.shiftKey && event.key.startsWith("Arrow")) {
    const towards = (name: string) => (event.key === `Arrow${name}` ? PAN : 0);
    return () => camera.pan(towards("Left") - towards("Right"), towards("Up") - towards("Down"));
  }
  const { selection } = view.state;
  const actions: Record<string, () => unknown> = {
    ArrowDown: () => walk(view, 1),
    ArrowUp: () => walk(view, -1),
    "+": () => camera.zoomBy(1.25),
    "=": () => camera.zoomBy(1.25),
    "-": () => camera.zoomBy(0.8),
    h: () => view.reset(),
    f: () => view.scene && camera.fit(view.scene),
    Escape: () => (event.target as HTMLElement).blur(),
    ...(selection !== null && onSelection(view, selection)),
  };
  return actions[event.key];
}
