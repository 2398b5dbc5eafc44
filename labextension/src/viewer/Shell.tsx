// The outermost element of every view.

import type { ComponentChildren, Ref } from "preact";

interface Props {
  readonly kind: "trace" | "tables" | "comparison";
  readonly live: boolean;
  readonly fill?: boolean;
  readonly root?: Ref<HTMLElement>;

  readonly children: ComponentChildren;
}

/** Without this attribute, JupyterLab would take `d d` as "delete this cell". */
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";

function onKeyDown(event: KeyboardEvent): void {
  const root = event.currentTarget as HTMLElement;
  const saving = (event.ctrlKey || event.metaKey) && event.key === "s";
  root.toggleAttribute(NO_SHORTCUTS, !saving);
  const search = root.querySelector<HTMLElement>("[role=searchbox]");
  if (search && event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
  if (event.defaultPrevented) event.stopPropagation();
}

export function Shell({ kind, live, fill, root, children }: Props) {
  return (
    <section
      ref={root}
      class={`tx tx-${kind}${fill ? " tx-fill" : ""}`}
      aria-label={`Explorer ${kind}`}
      data-explorer={live ? "live" : "saved"}
      {...{ [NO_SHORTCUTS]: "" }}
      tabIndex={-1}
      onKeyDown={onKeyDown}
    >
      {children}
    </section>
  );
}
