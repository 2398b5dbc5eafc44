// The outermost element of every view, and the note that says whether the view is live.

import type { ComponentChildren, Ref } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { TableChoices } from "./tables/DataTable";

interface Props {
  readonly kind: "trace" | "tables" | "comparison";
  readonly live: boolean;
  readonly fill?: boolean;
  readonly root?: Ref<HTMLElement>;
  readonly children: ComponentChildren;
}

function onKeyDown(event: KeyboardEvent): void {
  const root = event.currentTarget as HTMLElement;
  // A notebook would take `x` as "cut this cell". Only the key that saves is passed on.
  if (!((event.ctrlKey || event.metaKey) && event.key === "s")) event.stopPropagation();
  const target = event.target as Element;
  if (event.defaultPrevented || target.closest("input, select, textarea")) return;
  const search = root.querySelector<HTMLElement>("[role=searchbox]");
  if (search && event.key === "/") {
    event.preventDefault();
    search.focus();
    return;
  }
  // The graph's keys also work from a button or a search result, except those that such an element needs itself.
  const graph = root.querySelector<HTMLElement>(".tx-surface");
  const needed = target === root ? /^Tab$/ : target.closest(".tx-scroll, .tx-menu") ? /^( |..+)$/ : /^( |Enter|Tab)$/;
  if (!graph?.offsetParent || target.closest(".tx-surface") || needed.test(event.key)) return;
  const { key, shiftKey, ctrlKey, metaKey, altKey } = event;
  const copy = new KeyboardEvent("keydown", { key, shiftKey, ctrlKey, metaKey, altKey, cancelable: true });
  if (!graph.dispatchEvent(copy)) event.preventDefault();
}

/** Takes the focus back when the element that had it is removed. Otherwise the next key would go to the notebook. */
function useKeptFocus(): (event: FocusEvent) => void {
  const last = useRef<{ root: HTMLElement; focused: Element } | null>(null);
  useEffect(() => {
    if (last.current?.focused.isConnected !== false) return;
    if (document.activeElement === document.body) last.current.root.focus({ preventScroll: true });
    else last.current = null;
  });
  return (event) => {
    last.current = { root: event.currentTarget as HTMLElement, focused: event.target as Element };
  };
}

export function Shell({ kind, live, fill, root, children }: Props) {
  return (
    <section
      ref={root}
      class={`tx tx-${kind}${fill ? " tx-fill" : ""}`}
      aria-label={`Explorer ${kind}`}
      data-explorer={live ? "live" : "saved"}
      tabIndex={-1}
      onKeyDown={onKeyDown}
      onFocusIn={useKeptFocus()}
    >
      <TableChoices.Provider value={useRef(new Map()).current}>{children}</TableChoices.Provider>
    </section>
  );
}

export function Connection({ live, partial }: { live: boolean; partial?: boolean }) {
  return (
    <span
      class="tx-connection"
      title={live ? "Connected to the kernel" : "Shown from what was saved, without a kernel"}
    >
      {live ? "live" : partial ? "saved, upper levels only" : "saved"}
    </span>
  );
}
