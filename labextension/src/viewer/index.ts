// The viewer's entry points. It knows nothing of Jupyter and uses no network.

import { type ComponentChild, h, render } from "preact";
import { App } from "./App";
import { Comparison } from "./comparison/Comparison";
import { linkedViews } from "./comparison/link";
import { Controller } from "./controller";
import { messageOf } from "./format";
import type { ComparisonOptions, Lifetime, Options, TablesOptions, TablesViewer, Viewer } from "./options";
import css from "./styles/viewer.css";
import { LiveTables } from "./tables/LiveTables";

export { Archive } from "./archive";
export { prepare } from "./layout/engine";
export type { Options, Place } from "./options";
export { unpack, unpackAny, unpackContrast } from "./read";
export type { Statuses } from "./source";
export type { ViewState } from "./state";

/**
 * Gives a function that draws into `element` until the signal is aborted. The styles are put beside the view, so that
 * they apply in any frame or shadow root.
 */
function renderInto(
  element: HTMLElement,
  { signal, fill }: Lifetime,
  dispose?: () => void,
): (content: ComponentChild) => void {
  const [style, host] = [document.createElement("style"), document.createElement("div")];
  style.textContent = css;
  host.style.cssText = `width:100%;min-width:0;${fill ? "height:100%" : ""}`;
  element.append(style, host);
  const end = () => {
    render(null, host);
    style.remove();
    host.remove();
    dispose?.();
  };
  if (signal?.aborted) end();
  signal?.addEventListener("abort", end, { once: true });
  return (content) => signal?.aborted || render(content, host);
}

/** Shows a trace. */
export function mount(element: HTMLElement, options: Options): Viewer {
  const view = new Controller(options);
  renderInto(element, options, () => view.dispose())(h(App, { view }));
  return {
    select: (key) => void (key !== view.state.selection && view.goTo(key)),
    describe: (key) =>
      view.source.describe(key).catch(() => {
        const node = view.source.nodes.get(key);
        return node ? { node } : null;
      }),
    setStatuses: (stale) => view.setStatuses(stale),
    setOverlay: (overlay) => view.setOverlay(overlay),
    setKernel: (kernel) => view.setKernel(kernel),
  };
}

/** Shows a live model's tables. */
export function mountTables(element: HTMLElement, options: TablesOptions): TablesViewer {
  const draw = renderInto(element, options);
  let current = options;
  const update: TablesViewer["update"] = (changes) => {
    current = { ...current, ...changes };
    draw(h(LiveTables, current));
  };
  update({});
  return { update };
}

/** Shows two traces side by side. */
export function mountComparison(element: HTMLElement, options: ComparisonOptions): void {
  const { comparison: contrast, fill, onOpenInTab } = options;
  const views = linkedViews(contrast);
  const dispose = () => views.map((view) => view.dispose());
  renderInto(element, options, dispose)(h(Comparison, { contrast, views, fill, onOpenInTab }));
}

/** Says why something cannot be shown. */
export function showRefusal(element: HTMLElement, error: unknown): void {
  element.replaceChildren();
  renderInto(element, {})(h("p", { class: "tx tx-refusal", role: "alert" }, messageOf(error)));
}
