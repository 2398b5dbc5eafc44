// Makes the two views of a comparison, so that opening or selecting a box in one view does the same in the other.

import { Controller, type Move } from "../controller";
import type { Source } from "../source";
import { revealed, type ViewState, withKey } from "../state";
import type { ComparedSnapshot, Contrast } from "../wire";

export type LinkedViews = readonly [Controller, Controller];
/** For the key of a box in one trace, the key of the corresponding box in the other. */
type Partners = ReadonlyMap<string, string>;

/** Applies the change from `before` to `after` to the other view's `state`. Boxes without a partner are skipped. */
function mirrored(before: ViewState, after: ViewState, partners: Partners, state: ViewState, source: Source) {
  let next = state;
  let move: Move | undefined;
  for (const part of ["open", "unfolded"] as const) {
    for (const key of new Set([...before[part], ...after[part]])) {
      const [partner, present] = [partners.get(key), after[part].includes(key)];
      if (!partner || present === before[part].includes(key) || !source.levels.has(partner)) continue;
      next = { ...next, [part]: withKey(next[part], partner, present) };
      move ??= { kind: "hold", key: partner, dx: 0 };
    }
  }
  // The partner of a member may lie in another repeat, or in none, since a difference splits a repeat.
  for (const [repeat, member] of after.members.filter((pair) => !before.members.includes(pair))) {
    const partner = partners.get(member);
    if (!partner) continue;
    const around = source.around(partner);
    const { key: parent } = around.at(-1) ?? { key: "" };
    next = revealed({ ...next, open: withKey(next.open, partner, after.open.includes(member)) }, around, partner);
    move = parent === partners.get(repeat) ? { kind: "hold", key: parent, dx: 0 } : { kind: "show", key: partner };
  }
  if (after.selection !== before.selection) {
    const key = partners.get(after.selection ?? "") || null;
    next = { ...(key ? revealed(next, source.around(key), key) : next), selection: key };
    if (key) move = { kind: "show", key };
  }
  return { next, move };
}

function viewOf({ snapshot, marks = [] }: ComparedSnapshot, diverging?: string | null): Controller {
  const view = new Controller({ snapshot });
  const values: Record<string, string> = Object.fromEntries(
    marks.map(([key, mark]) => [key, mark === "inside" ? "differs inside" : mark]),
  );
  if (diverging) values[diverging] = "first divergence";
  view.setOverlay({ title: "Differences", values });
  return view;
}

export function linkedViews({ left, right, pairs = [], divergence }: Contrast): LinkedViews {
  const [first, second] = [viewOf(left, divergence?.left), viewOf(right, divergence?.right)];
  let mirroring = false;
  const link = (lead: Controller, other: Controller, partners: Partners) => {
    let last = lead.state;
    lead.subscribe(() => {
      const before = last;
      last = lead.state;
      if (mirroring || before === last) return;
      const { next, move } = mirrored(before, last, partners, other.state, other.source);
      mirroring = true;
      other.change(next, move);
      mirroring = false;
    });
  };
  link(first, second, new Map(pairs));
  link(second, first, new Map(pairs.map(([a, b]) => [b, a])));
  return [first, second];
}
