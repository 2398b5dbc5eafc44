// A trace's view: tools above, the outline, the graph or a table, the inspector, and tabs below.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Controller } from "./controller";
import { plural, sentence, whole } from "./format";
import { Canvas } from "./graph/Canvas";
import { useChanges, useSize } from "./hooks";
import { rove, Tabs } from "./panels/controls";
import { Findings } from "./panels/Findings";
import { IconButton } from "./panels/Icon";
import { Facts, Inspector } from "./panels/Inspector";
import { Outline } from "./panels/Outline";
import { Results, useSearch } from "./panels/Results";
import { isStale } from "./panels/Tensors";
import { Shell } from "./Shell";
import { ColourPicker, ExportMenu, SearchField, Shortcuts, WindowTools } from "./Toolbar";
import { DataTable } from "./tables/DataTable";
import { Memory } from "./tables/Memory";
import type { Notice } from "./wire";

/** From this width there is room for the outline beside the graph and the inspector. */
const WIDE = 980;

function TablePane({ view, name }: { view: Controller; name: string }) {
  const { source } = view;
  const table = source.tables.get(name);
  if (!table) return null;
  if (name === "memory") return <Memory table={table} onPick={(key) => view.select(key)} />;
  const cut = table.rows.length < table.total && !source.connected;
  return (
    <DataTable
      label={sentence(name)}
      table={table}
      load={(query) => source.page({ type: "table", name, ...query })}
      version={source.connected}
      waiting={source.waiting}
      selection={view.state.selection}
      onPick={(key) => view.select(key)}
      onOpen={(key) => view.goTo(key)}
      note={
        cut
          ? `The first ${whole(table.rows.length)} of ${whole(table.total)} rows. The rest need the kernel.`
          : undefined
      }
    />
  );
}

function SidePane({ view, side, onSide }: { view: Controller; side: string; onSide: (side: string) => void }) {
  const { notices = [] } = view.options.snapshot.overview;
  const tabs = [["outline", "Outline"] as const, ["findings", `Findings ${notices.length || ""}`.trim()] as const];
  return (
    <>
      <Tabs label="Side panel" tabs={tabs} current={side} onChange={onSide} />
      {side === "outline" ? (
        <Outline view={view} />
      ) : (
        <section class="tx-scroll" aria-label="Findings" onKeyDown={(event) => rove(event, "button")}>
          <Findings notices={notices} onGo={(key) => view.goTo(key)} />
          {notices.length === 0 && <p class="tx-note">Nothing to report.</p>}
        </section>
      )}
    </>
  );
}

function Alerts({ view, onClick }: { view: Controller; onClick: () => void }) {
  const { notices = [] } = view.options.snapshot.overview;
  const has = (severity: Notice["severity"]) => notices.some((notice) => notice.severity === severity);
  const worst = has("error") ? "error" : has("warning") ? "warning" : "info";
  const stale = Object.values(view.stale).filter(isStale).length;
  return (
    <>
      {notices.length > 0 && (
        <button type="button" class={`tx-alert tx-${worst}`} onClick={onClick}>
          {plural(notices.length, worst === "info" ? "note" : "finding")}
        </button>
      )}
      {stale > 0 && (
        <button
          type="button"
          class="tx-alert tx-warning"
          title="Changed since the trace"
          onClick={() => view.select(null)}
        >
          {whole(stale)} stale
        </button>
      )}
    </>
  );
}

function Connection({ view }: { view: Controller }) {
  const { live, connected, snapshot } = view.source;
  const partial = snapshot.complete === false && !connected;
  const lacking = partial ? "deeper levels and values" : "values";
  return (
    <span class="tx-connection" title={live ? "Connected to the kernel" : `Without the kernel there are no ${lacking}`}>
      {live ? "live" : partial ? "saved, upper levels only" : "saved"}
    </span>
  );
}

/** The tab in front. A box that was picked in a table is shown when the graph comes back. */
function useTab(view: Controller): [string, (tab: string) => void] {
  const [tab, setTab] = useState("graph");
  const left = useRef(view.state.selection);
  useLayoutEffect(() => setTab("graph"), [view.visits]);
  const change = (next: string) => {
    if (tab === "graph") left.current = view.state.selection;
    else if (next === "graph" && left.current !== view.state.selection) view.goTo(view.state.selection);
    setTab(next);
  };
  return [tab, change];
}

export function App({ view }: { view: Controller }) {
  useChanges(view);
  const root = useRef<HTMLElement>(null);
  const { width } = useSize(root);
  const [tab, setTab] = useTab(view);
  const [query, setQuery] = useState("");
  const [side, setSide] = useState("outline");
  const [sideChoice, setSideChoice] = useState<boolean | null>(null);
  const found = useSearch(view, query.trim());

  const { options, source } = view;
  const sideShown = sideChoice ?? (width >= WIDE && tab === "graph");
  const showSide = (name: string, shown = true) => {
    setQuery("");
    setSide(name);
    setSideChoice(shown);
  };
  const beside = query.trim() ? (
    <Results view={view} found={found} />
  ) : (
    sideShown && <SidePane view={view} side={side} onSide={setSide} />
  );
  const tabs = ["graph", ...source.tables.keys()].map((name) => [name, sentence(name)] as const);
  return (
    <Shell kind="trace" root={root} live={source.live} fill={options.fill}>
      <header class="tx-bar">
        <IconButton icon="side" label="Side panel" pressed={sideShown} onClick={() => showSide(side, !sideShown)} />
        <h2>{options.snapshot.overview.root.label}</h2>
        <Facts node={options.snapshot.overview.root} />
        <Alerts view={view} onClick={() => showSide("findings")} />
        <SearchField query={query} onQuery={setQuery} root={root} />
        <ColourPicker view={view} />
        <ExportMenu view={view} root={root} />
        <WindowTools root={root} onOpenInTab={options.onOpenInTab} />
      </header>
      <div class="tx-panes">
        {beside && <div class="tx-side">{beside}</div>}
        <div class="tx-centre" data-tab={tab === "graph" ? "graph" : "table"}>
          <Canvas view={view} />
          <TablePane key={tab} view={view} name={tab} />
        </div>
        <Inspector view={view} />
      </div>
      <footer class="tx-foot">
        <Tabs label="Views" tabs={tabs} current={tab} onChange={setTab} />
        <Connection view={view} />
        <Shortcuts />
      </footer>
    </Shell>
  );
}
