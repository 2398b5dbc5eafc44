// Two traces side by side, with their differences marked and listed.

import { useRef, useState } from "preact/hooks";
import { count, plural, whole } from "../format";
import { Canvas } from "../graph/Canvas";
import { useChanges } from "../hooks";
import { measures } from "../measures";
import { rove } from "../panels/controls";
import { Inspector } from "../panels/Inspector";
import { Results, useSearch } from "../panels/Results";
import { Breakable, Message } from "../panels/text";
import { Shell } from "../Shell";
import { ExportMenu, SearchField, Shortcuts, WindowTools } from "../Toolbar";
import type { Contrast, Difference, Node } from "../wire";
import { ErrorPlot, errorText } from "./ErrorPlot";
import type { LinkedViews } from "./link";

const MOST_LISTED = 500;
const SEVERITY = { added: "good", removed: "error", changed: "warning" };
const SIGNS = { added: "+", removed: "−", changed: "~" };
const TOTALS = [
  ...measures,
  { heading: "parameters", read: (node: Node) => node.parameters, show: count },
  { heading: "ops", read: (node: Node) => node.ops, show: whole },
];

/** The totals that both traces know, and that read differently. */
function changedTotals(a: Node, b: Node): string[] {
  return TOTALS.flatMap(({ heading, read, show }) => {
    const [before, after] = [a, b].map(read).map((amount) => typeof amount === "number" && show(amount));
    return before && after && before !== after ? `${heading} ${before} → ${after}` : [];
  });
}

function verdicts({ differences = [], divergence, errors }: Contrast): string[] {
  if (errors) return ["by value", divergence ? "they diverge" : "no divergence"];
  const structure = differences.length > 0 ? plural(differences.length, "difference") : "the same structure";
  return divergence ? [structure, "statistics diverge"] : [structure];
}

type CardProps = { difference: Difference; views: LinkedViews; title?: string; agrees?: boolean };

function Card({ difference, views, title, agrees }: CardProps) {
  const { change, label, left, right, note } = difference;
  const [view, key] = left === null ? [views[1], right] : [views[0], left];
  return (
    <button
      type="button"
      class={`tx-notice tx-${agrees ? "good" : SEVERITY[change]}`}
      aria-current={view.state.selection === key}
      onClick={() => view.goTo(key)}
    >
      <b>
        <span class="tx-sign">{agrees ? "=" : SIGNS[change]}</span>
        <span>
          <Breakable text={label} />
        </span>
      </b>
      <span>
        <Message text={[title ?? change, note].filter(Boolean).join(": ")} />
      </span>
    </button>
  );
}

function Differences({ contrast, views }: { contrast: Contrast; views: LinkedViews }) {
  const { differences = [], divergence, errors } = contrast;
  const last = errors?.last_agreement;
  return (
    <section class="tx-scroll" aria-label="Differences" onKeyDown={(event) => rove(event, "button")?.click()}>
      {last && (
        <Card
          difference={{ ...last, change: "changed", note: errorText(last) }}
          views={views}
          title="last agreement"
          agrees
        />
      )}
      {divergence && <Card difference={divergence} views={views} title="first divergence" />}
      {differences.slice(0, MOST_LISTED).map((difference, index) => (
        <Card key={index} difference={difference} views={views} />
      ))}
      {errors && (
        <p class="tx-note">
          <Message text={errors.basis} />
        </p>
      )}
      {!errors && differences.length === 0 && <p class="tx-note">The two have the same structure.</p>}
      {differences.length > MOST_LISTED && <p class="tx-note">The rest are in the comparison's table().</p>}
    </section>
  );
}

type Props = { contrast: Contrast; views: LinkedViews; fill?: boolean; onOpenInTab?: () => void };

export function Comparison({ contrast, views, fill, onOpenInTab }: Props) {
  useChanges(views[0]);
  useChanges(views[1]);
  const root = useRef<HTMLElement>(null);
  const [query, setQuery] = useState("");
  // What only the second trace has is among the differences.
  const found = useSearch(views[0], query.trim());
  const selected = views.some((view) => view.state.selection !== null);
  return (
    <Shell kind="comparison" root={root} live={false} fill={fill}>
      <header class="tx-bar">
        <h2>{views.map((view) => view.overview.root.label).join(" and ")}</h2>
        <p class="tx-facts">
          {verdicts(contrast).map((verdict) => (
            <span key={verdict}>{verdict}</span>
          ))}
          {changedTotals(views[0].overview.root, views[1].overview.root).map((total) => (
            <span key={total}>{total}</span>
          ))}
        </p>
        <SearchField query={query} onQuery={setQuery} root={root} />
        <ExportMenu views={views} />
        <Shortcuts />
        <WindowTools root={root} onOpenInTab={onOpenInTab} />
      </header>
      {contrast.errors && contrast.errors.points.length > 0 && <ErrorPlot plot={contrast.errors} views={views} />}
      <div class="tx-panes">
        <div class="tx-side">
          {query.trim() ? <Results view={views[0]} found={found} /> : <Differences contrast={contrast} views={views} />}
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
