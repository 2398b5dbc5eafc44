// What a selected box is joined to, as far as the picture shows.

import { groupBy } from "./collections";
import type { Line } from "./layout/lines";
import type { Scene } from "./layout/scene";

export type Direction = "upstream" | "downstream";

/** The lines into and out of a box, followed across borders, and the closed boxes at their far ends. */
export function neighbours(scene: Scene, key: string | null): Map<Line | string, "input" | "output"> {
  const found = new Map<Line | string, "input" | "output">();
  const lines = scene.frames.flatMap((frame) => frame.lines);
  for (const [role, near, far] of [["input", 1, 0] as const, ["output", 0, 1] as const]) {
    const meeting = groupBy(lines, (line) => line.joins[near]);
    const own = lines.filter(({ wire }) => (near ? wire.to : wire.from).item === key);
    const tensors = new Set(own.flatMap(({ wire }) => wire.edges.map((edge) => edge.tensor)));
    const carries = (line: Line) => line.wire.edges.some((edge) => tensors.has(edge.tensor));
    const reached = new Set(own);
    for (const line of reached) {
      const joint = line.joins[far];
      const next = scene.boxes.has(joint) ? [] : (meeting.get(joint) ?? []);
      // In a folded repeat the line goes on under another member's tensor.
      for (const other of next.some(carries) ? next.filter(carries) : next) reached.add(other);
      found.set(line, role).set(joint, role);
    }
  }
  return found;
}

/** The drawn boxes that lead to a box, or follow from it. A closed box joins all its inputs to all its outputs. */
export function reachable(scene: Scene, key: string, direction: Direction): Set<string> {
  const [near, far] = direction === "upstream" ? ([1, 0] as const) : ([0, 1] as const);
  const lines = scene.frames.flatMap((frame) => frame.lines);
  const meeting = groupBy(lines, (line) => line.joins[near]);
  const reached = new Set(lines.filter(({ wire }) => (near ? wire.to : wire.from).item === key));
  const keys = new Set<string>();
  for (const line of reached) {
    keys.add((far ? line.wire.to : line.wire.from).item);
    for (const next of meeting.get(line.joins[far]) ?? []) reached.add(next);
  }
  return new Set([...keys].filter((other) => scene.boxes.has(other)));
}
