// What a selected box is joined to, as far as the picture shows.

import { groupBy } from "./collections";
import type { Line } from "./layout/lines";
import type { Scene } from "./layout/scene";

export type Direction = "upstream" | "downstream";

/** The lines into and out of a box, followed across borders, and the innermost drawn boxes at their far ends. */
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
      // A folded repeat joins the member that it shows to the lines of its first and last, which carry other tensors.
      const next = scene.boxes.has(joint) ? [] : (meeting.get(joint) ?? []).filter(carries);
      for (const other of next) reached.add(other);
      found.set(line, role);
      const end = far ? line.wire.to : line.wire.from;
      if (end.kind === "box" && next.length === 0) found.set(end.item, role);
      if (line.wire.from.kind === "tag") for (const { source } of line.wire.edges) found.set(source ?? "", role);
    }
  }
  return found;
}

/** A link in the search for reachable boxes: the names at its ends, as in `Line.joins`, and the item at each end. */
type Step = { readonly joins: readonly [string, string]; readonly items: readonly [string, string] };

/** The steps along a line. No line leads from a tensor's producer to its tags, so extra steps join them by its id. */
function stepsOf({ joins, wire: { from, to, edges } }: Line): Step[] {
  const byName = edges.flatMap(({ tensor, source }): Step[] => {
    const name = `\ntensor\n${tensor}`;
    const made: Step = { joins: [from.kind === "box" ? joins[0] : (source ?? ""), name], items: [source ?? "", name] };
    const used: Step = { joins: [name, joins[1]], items: [name, to.item] };
    return [...(source === null ? [] : [made]), ...(from.kind === "tag" ? [used] : [])];
  });
  return [{ joins, items: [from.item, to.item] }, ...byName];
}

/** The drawn boxes that lead to a box, or follow from it. A closed box joins all its inputs to all its outputs. */
export function reachable(scene: Scene, key: string, direction: Direction): Set<string> {
  const [near, far] = direction === "upstream" ? ([1, 0] as const) : ([0, 1] as const);
  const steps = scene.frames.flatMap((frame) => frame.lines).flatMap(stepsOf);
  const meeting = groupBy(steps, (step) => step.joins[near]);
  const reached = new Set(steps.filter((step) => step.items[near] === key));
  for (const step of reached) for (const next of meeting.get(step.joins[far]) ?? []) reached.add(next);
  return new Set([...reached].map((step) => step.items[far]).filter((other) => scene.boxes.has(other)));
}
