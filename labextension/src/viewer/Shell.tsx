// The outermost element of every view, and the word on whether a kernel is behind it.

import type { ComponentChildren, Ref } from "preact";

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
  const search = root.querySelector<HTMLElement>("[role=searchbox]");
  if (search && event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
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
    >
      {children}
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
