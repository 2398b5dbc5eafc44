// The user's view of a trace, as plain data.

import type { Level, Node, Overview } from "./wire";

export interface ViewState {
  readonly open: readonly string[];
  /** The repeats that show all their members. */
  readonly unfolded: readonly string[];
  /** The member that each folded repeat shows, as pairs of keys. */
  readonly members: ReadonlyArray<readonly [string, string]>;
  readonly selection: string | null;
  /** `phase`, `overlay` for the user's own data, or the name of a metric. */
  readonly colouring: string;
  /** What boxes show beside their names, of `PICTURE.LABELS`. */
  readonly labels: readonly string[];
}

export const withoutOverlay = (colouring: string) => (colouring === "overlay" ? "phase" : colouring);

export function firstState(overview: Overview, earlier?: Partial<ViewState> | null): ViewState {
  const open = earlier?.open ?? overview.open ?? [];
  const selection = overview.selection ?? earlier?.selection ?? null;
  const usual = overview.root.graph ? "graph" : "phase";
  const colouring = withoutOverlay(earlier?.colouring ?? usual); // an earlier overlay belongs to another trace
  return { unfolded: [], members: [], labels: [], ...earlier, open, selection, colouring };
}

export function withKey(keys: readonly string[], key: string, present: boolean): readonly string[] {
  if (keys.includes(key) === present) return keys;
  return present ? [...keys, key] : keys.filter((other) => other !== key);
}

export function withMember(state: ViewState, repeat: string, member: string): ViewState {
  if (state.members.some(([key, shown]) => key === repeat && shown === member)) return state;
  return { ...state, members: [...state.members.filter(([key]) => key !== repeat), [repeat, member]] };
}

/** The severity that a box is marked with. A finding of severity `info` gives no mark. */
export const problemOf = ({ failed, severity }: Node) => (failed ? "error" : severity === "info" ? null : severity);

/** The position of the member that a folded repeat shows: the chosen one, or else the most interesting. */
export function shownMember(state: ViewState, repeat: Level): number {
  const chosen = state.members.find(([key]) => key === repeat.key)?.[1];
  const preferences = [
    (node: Node) => node.key === chosen,
    (node: Node) => node.failed,
    (node: Node) => state.open.includes(node.key),
    problemOf,
  ];
  return preferences.map((prefers) => repeat.nodes.findIndex(prefers)).find((index) => index >= 0) ?? 0;
}

/** Opens the boxes `around` the box `key` (outermost first), and has each repeat show the member that holds it. */
export function revealed(state: ViewState, around: readonly Node[], key: string): ViewState {
  return around.reduce((next, box, depth) => {
    const open = withKey(next.open, box.key, true);
    return { ...(box.kind === "repeat" ? withMember(next, box.key, around[depth + 1]?.key ?? key) : next), open };
  }, state);
}
