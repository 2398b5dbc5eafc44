// The outermost element of every view.

import type { ComponentChildren, Ref } from "preact";

interface Props {
  readonly kind: "trace" | "tables" | "comparison";
  readonly live: boolean;
  readonly fill?: boolean;
  readonly root?: Ref<HTMLElement>;
  readonly onKeyDown?: (event: KeyboardEvent) => void;
  readonly children: ComponentChildren;
}

export function Shell({ kind, live, fill, root, onKeyDown, children }: Props) {
  return (
    <section
      ref={root}
      class={`tx tx-${kind}${fill ? " tx-fill" : ""}`}
      aria-label={`Explorer ${kind}`}
      data-explorer={live ? "live" : "saved"}
      // Without this, JupyterLab would take `d d` as "delete this cell".
      data-lm-suppress-shortcuts
      tabIndex={-1}
      onKeyDown={(event) => {
        onKeyDown?.(event);
        if (event.defaultPrevented) event.stopPropagation();
      }}
    >
      {children}
    </section>
  );
}
