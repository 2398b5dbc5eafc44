// A trace's view: tools above, the outline, the graph or a table, the inspector, and tabs below.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Controller } from "./controller";
import { plural, sentence, whole } from "./format";
import { Canvas } from "./graph/Canvas";
import { useChanges, useSize } from "./hooks";
import { BadValue } from "./panels/BadValue";
import { Coverage } from "./panels/Coverage";
import { rove, Tabs } from "./panels/controls";
import { Findings } from "./panels/Findings";
import { History } from "./panels/History";
import { IconButton } from "./panels/Icon";
import { Inspector } from "./panels/Inspector";
import { Outline } from "./panels/Outline";
import { Results, useSearch } from "./panels/Results";
import { TimedSource } from "./panels/Source";
import { staleCaptures } from "./panels/Stale";
import { Facts } from "./panels/text";
import { Connection, Shell } from "./Shell";
import { ColourPicker, ExportMenu, LabelMenu, SearchField, Shortcuts, WindowTools } from "./Toolbar";
import { DataTable } from "./tables/DataTable";
import { Memory, STORAGES } from "./tables/Memory";

/** From this width there is room for the outline beside the graph and the inspector. */
const WIDE = 980;
/** This table is sorted with the best rows first, so it opens at the top and not at the selection. */
const RANKING = "checkpoint_savings";

const titleOf = (tab: string) => (tab === RANKING ? "Checkpointing" : sentence(tab));

function TablePane({ view, name, onPick }: { view: Controller; name: string; onPick: (key: string) => void }) {
  const { source } = view;
  const { selection } = view.state;
  const table = source.tables.get(name);
  if (!table) return null;
  if (name === "memory") return <Memory view={view} table={table} onPick={onPick} />;
  return (
    <DataTable
      label={titleOf(name)}
      ranked={name === RANKING}
      table={table}
      load={(query) => source.page({ type: "table", name, ...query })}
      connected={source.connected}
      waiting={source.waiting}
      selection={selection}
      inSelection={(key) => source.around(key).some((box) => box.key === selection)}
      onPick={onPick}
      onOpen={(key) => view.goTo(key)}
    />
  );
}

function SidePane({ view, side, onSide }: { view: Controller; side: string; onSide: (side: string) => void }) {
  const { notices = [], coverage, wall_time } = view.overview;
  const found = [...notices, ...(view.source.badValue?.notices ?? [])];
  const hasProblems = found.some(({ severity }) => severity !== "info");
  const tabs = [
    ["outline", "Outline"] as const,
    ...(wall_time ? [["source", "Source"] as const] : []),
    ["findings", `Findings ${notices.length || ""}`.trim()] as const,
  ];
  return (
    <>
      <Tabs label="Side panel" tabs={tabs} current={side} onChange={onSide} />
      {side === "outline" ? (
        <Outline view={view} />
      ) : side === "source" && wall_time ? (
        <TimedSource view={view} time={wall_time} />
      ) : (
        <section class="tx-scroll" aria-label="Findings" onKeyDown={(event) => rove(event, "button")}>
          <Findings notices={notices} onGo={(key) => view.goTo(key)} />
          <BadValue view={view} />
          <Coverage coverage={coverage} hasProblems={hasProblems} />
        </section>
      )}
    </>
  );
}

function Alerts({ view, onFindings, onStale }: { view: Controller; onFindings: () => void; onStale: () => void }) {
  const { notices = [], coverage } = view.overview;
  const problems = notices.filter(({ severity }) => severity !== "info");
  const worst = problems.some(({ severity }) => severity === "error") ? "error" : (problems[0]?.severity ?? "info");
  const counts = Object.entries({ finding: problems.length, note: notices.length - problems.length });
  const stale = staleCaptures(view).length;
  return (
    <>
      {notices.length > 0 && (
        <button type="button" class={`tx-alert tx-${worst}`} onClick={onFindings}>
          {counts.flatMap(([noun, count]) => (count ? plural(count, noun) : [])).join(", ")}
        </button>
      )}
      {notices.length === 0 && (coverage?.checked || coverage?.offer) && (
        <button type="button" class="tx-alert tx-quiet" onClick={onFindings}>
          {coverage.checked ? "No problem found" : "Check…"}
        </button>
      )}
      {stale > 0 && (
        <button
          type="button"
          class="tx-alert tx-warning"
          title="Captures that have changed since the trace"
          onClick={onStale}
        >
          {whole(stale)} stale
        </button>
      )}
    </>
  );
}

/** Without a kernel, the status `same` holds only for some time in the past. */
function StatusesNote({ view: { source, statusesUpdated } }: { view: Controller }) {
  const { columns = [], rows = [] } = source.tables.get("captures") ?? {};
  if (source.live || !rows[0]?.[columns.indexOf("status")]) return null;
  return <span class="tx-connection">status as {statusesUpdated ? "last seen" : "first shown"} ·</span>;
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

/** Whether the inspector is shown. A table has the whole width until one of its rows is picked. */
function useInspector(tab: string): [boolean, (shown: boolean) => void] {
  const [besideGraph, setBesideGraph] = useState(true);
  const [besideTable, setBesideTable] = useState(false);
  useLayoutEffect(() => setBesideTable(false), [tab]);
  return tab === "graph" ? [besideGraph, setBesideGraph] : [besideTable, setBesideTable];
}

export function App({ view }: { view: Controller }) {
  useChanges(view);
  const root = useRef<HTMLElement>(null);
  const { width } = useSize(root);
  const [tab, setTab] = useTab(view);
  const [query, setQuery] = useState("");
  const { coverage, wall_time } = view.overview;
  const [side, setSide] = useState(coverage?.checked ? "findings" : wall_time ? "source" : "outline");
  const [sideChoice, setSideChoice] = useState<boolean | null>(view.overview.coverage?.checked || null);
  const [inspectorShown, showInspector] = useInspector(tab);
  const found = useSearch(view, query.trim());

  const { options, source } = view;
  const sideShown = sideChoice ?? (width >= WIDE && tab === "graph");
  const showSide = (name: string, shown = true) => {
    setQuery("");
    setSide(name);
    setSideChoice(shown);
  };
  const inspect = (key: string | null) => {
    view.select(key);
    showInspector(true);
  };
  const beside = query.trim() ? (
    <Results view={view} found={found} />
  ) : (
    sideShown && <SidePane view={view} side={side} onSide={setSide} />
  );
  const tabs = ["graph", ...source.tables.keys()]
    .filter((name) => name !== STORAGES)
    .map((name) => [name, titleOf(name)] as const);
  return (
    <Shell kind="trace" root={root} live={source.live} fill={options.fill}>
      <header class="tx-bar">
        <IconButton icon="side" label="Side panel" pressed={sideShown} onClick={() => showSide(side, !sideShown)} />
        <h2>{view.overview.root.label}</h2>
        <Facts node={view.overview.root} peak={view.overview.peak_bytes} />
        <Alerts view={view} onFindings={() => showSide("findings")} onStale={() => inspect(null)} />
        <SearchField query={query} onQuery={setQuery} root={root} />
        <ColourPicker view={view} />
        <LabelMenu view={view} />
        <ExportMenu views={[view]} />
        <IconButton
          icon="inspector"
          label="Details panel"
          pressed={inspectorShown}
          onClick={() => showInspector(!inspectorShown)}
        />
        <WindowTools root={root} onOpenInTab={options.onOpenInTab} />
      </header>
      {view.overview.history && tab === "graph" && <History history={view.overview.history} />}
      <div class="tx-panes">
        {beside && <div class="tx-side">{beside}</div>}
        <div class="tx-centre" data-tab={tab === "graph" ? "graph" : "table"}>
          <Canvas view={view} />
          <TablePane key={tab} view={view} name={tab} onPick={inspect} />
        </div>
        {inspectorShown && <Inspector view={view} />}
      </div>
      <footer class="tx-foot">
        <Tabs label="Views" tabs={tabs} current={tab} onChange={setTab} />
        {tab === "captures" && <StatusesNote view={view} />}
        <Connection live={source.live} partial={!source.connected && !source.hasAllLevels} />
        <Shortcuts />
      </footer>
    </Shell>
  );
}
