// Two traces side by side. Their differences are marked and listed, and what is done to one is done to the other.

import { useRef } from "preact/hooks";
import { Controller } from "./controller";
import { plural } from "./format";
import { Canvas } from "./graph/Canvas";
import { useChanges } from "./hooks";
import { rove } from "./panels/controls";
import { Inspector } from "./panels/Inspector";
import { Shell } from "./Shell";
import { WindowTools } from "./Toolbar";
import type { Contrast, Difference, Side } from "./wire";

const MOST_LISTED = 500;
const SEVERITY = { added: "good", removed: "error", changed: "warning" };
const SIGNS = { added: "+", removed: "−", changed: "~" };

export type Pair = readonly [Controller, Controller];

/** Calls `follow` when `lead` opens, closes or selects a box that has a twin. */
function link(lead: Controller, other: Controller, twins: ReadonlyMap<string, string>, turn: { busy: boolean }): void {
  let last = lead.state;
  lead.subscribe(() => {
    const [before, { open, selection }] = [last, lead.state];
    last = lead.state;
    if (turn.busy) return;
    turn.busy = true;
    if (selection !== before.selection) other.goTo(twins.get(selection ?? "") ?? null);
    for (const key of [...open, ...before.open].filter((key) => open.includes(key) !== before.open.includes(key))) {
      const twin = twins.get(key);
      if (twin && selection === before.selection && other.state.open.includes(twin) !== open.includes(key))
        other.toggle(twin);
    }
    turn.busy = false;
  });
}

export function linkedViews({ left, right, pairs = [] }: Contrast): Pair {
  const viewOf = ({ snapshot, marks = [] }: Side) => {
    const view = new Controller({ snapshot });
    const values = Object.fromEntries(marks.map(([key, mark]) => [key, mark === "inside" ? "differs inside" : mark]));
    view.setOverlay({ title: "Differences", values });
    return view;
  };
  const [first, second, turn] = [viewOf(left), viewOf(right), { busy: false }];
  link(first, second, new Map(pairs), turn);
  link(second, first, new Map(pairs.map(([a, b]) => [b, a])), turn);
  return [first, second];
}

function Card({ difference, views, title }: { difference: Difference; views: Pair; title?: string }) {
  const { change, label, left, right, note } = difference;
  const [view, key] = left === null ? [views[1], right] : [views[0], left];
  return (
    <button
      type="button"
      class={`tx-notice tx-${SEVERITY[change]}`}
      aria-current={view.state.selection === key}
      onClick={() => view.goTo(key)}
    >
      <b>
        <span class="tx-sign">{SIGNS[change]}</span>
        {label}
      </b>
      <span>{[title ?? change, note].filter(Boolean).join(": ")}</span>
    </button>
  );
}

export function Comparison({ contrast, views, fill }: { contrast: Contrast; views: Pair; fill?: boolean }) {
  useChanges(views[0]);
  useChanges(views[1]);
  const root = useRef<HTMLElement>(null);
  const { differences = [], divergence } = contrast;
  const names = views.map((view) => view.options.snapshot.overview.root.label);
  const selected = views.some((view) => view.state.selection !== null);
  return (
    <Shell kind="comparison" root={root} live={false} fill={fill}>
      <header class="tx-bar">
        <h2>{names.join(" and ")}</h2>
        <p class="tx-facts">{plural(differences.length, "difference")}</p>
        <WindowTools root={root} />
      </header>
      <div class="tx-panes">
        <div class="tx-side">
          <section class="tx-scroll" aria-label="Differences" onKeyDown={(event) => rove(event, "button")?.click()}>
            {divergence && <Card difference={divergence} views={views} title="first divergence" />}
            {differences.slice(0, MOST_LISTED).map((difference, index) => (
              <Card key={index} difference={difference} views={views} />
            ))}
            {differences.length === 0 && <p class="tx-note">The two have the same structure.</p>}
            {differences.length > MOST_LISTED && <p class="tx-note">The rest are in the comparison's table().</p>}
          </section>
        </div>
        {views.map((view, index) => (
          <section key={index} class="tx-half" aria-label={index === 0 ? "First trace" : "Second trace"}>
            <div class="tx-centre">
              <Canvas view={view} legend={false} />
            </div>
            {selected && <Inspector view={view} />}
          </section>
        ))}
      </div>
    </Shell>
  );
}
