// The tree of boxes, each with its share of the whole. It opens and closes with the graph.

import { useLayoutEffect, useRef } from "preact/hooks";
import { METRICS } from "../colouring";
import type { Controller } from "../controller";
import { count } from "../format";
import type { Frame } from "../layout/scene";
import type { Node } from "../wire";
import { keepInView, rove } from "./controls";
import { Icon } from "./Icon";

const OPERATORS = { title: "Operators", read: (node: Node) => node.ops, show: count };
const MOST_ROWS = 1500;

/** What the bars measure: the colouring if it is an amount, else operators. */
function metricOf(view: Controller) {
  const metric = METRICS[view.state.colouring];
  return metric?.show ? { ...metric, show: metric.show } : OPERATORS;
}

/** A folded repeat lists all its members, so that the one with the largest share can be seen and picked. */
function rowsOf(view: Controller, frame: Frame, depth: number): Array<{ node: Node; depth: number; open: boolean }> {
  return (view.source.levels.get(frame.key)?.nodes ?? []).flatMap((node) => {
    const inside = view.scene?.boxes.get(node.key)?.inside;
    if (node.kind === "input" || node.kind === "output") return [];
    return [{ node, depth, open: Boolean(inside) }, ...(inside ? rowsOf(view, inside, depth + 1) : [])];
  });
}

export function Outline({ view }: { view: Controller }) {
  const { scene, state } = view;
  const current = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => keepInView(current.current), [state.selection, scene]);
  const metric = metricOf(view);
  const total = Number(metric.read(view.options.snapshot.overview.root));
  const rows = scene ? rowsOf(view, scene.root, 0).slice(0, MOST_ROWS) : [];
  const stop = rows.find(({ node }) => node.key === state.selection) ?? rows[0];
  const toggle = (node: Node, open: boolean) => {
    if (open || scene?.boxes.has(node.key)) view.toggle(node.key);
    else view.goTo(node.key).then(() => view.state.open.includes(node.key) || view.toggle(node.key));
  };
  return (
    <nav class="tx-scroll" aria-label="Outline" onKeyDown={(event) => rove(event, ".tx-pick")}>
      <p class="tx-column-head">{metric.title}</p>
      {rows.map(({ node, depth, open }) => {
        const [amount, selected] = [Number(metric.read(node) ?? 0), node.key === state.selection];
        const onKeyDown = ({ key }: KeyboardEvent) => key === (open ? "ArrowLeft" : "ArrowRight") && toggle(node, open);
        return (
          <div key={node.key} ref={selected ? current : undefined} class="tx-row" style={{ "--tx-depth": depth }}>
            <button
              type="button"
              class="tx-twisty"
              tabIndex={-1}
              disabled={!node.children}
              aria-label={open ? "Close" : "Open"}
              aria-expanded={open}
              onClick={() => toggle(node, open)}
            >
              <Icon name="chevron" />
            </button>
            <button
              type="button"
              class="tx-pick"
              title={`${node.label} ${node.caption ?? ""}`}
              tabIndex={node === stop?.node ? 0 : -1}
              aria-current={selected}
              onKeyDown={onKeyDown}
              onClick={() => view.goTo(node.key)}
            >
              <span class="tx-name">{node.label}</span>
              {(node.failed || (node.severity && node.severity !== "info")) && (
                <span class={`tx-sign tx-${node.failed ? "error" : node.severity}`}>!</span>
              )}
              <span class="tx-share" style={{ "--tx-share": total > 0 ? Math.min(1, amount / total) : 0 }}>
                {amount > 0 && metric.show(amount)}
              </span>
            </button>
          </div>
        );
      })}
    </nav>
  );
}
