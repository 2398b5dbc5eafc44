// Tabs, menus and lists that work by keyboard.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { Icon, type IconName } from "./Icon";

/** Moves the focus among the elements that match `selector`, for the two keys that mean back and on. */
export function rove(event: KeyboardEvent, selector: string, keys = ["ArrowUp", "ArrowDown"]): HTMLElement | undefined {
  const direction = keys.indexOf(event.key);
  if (direction < 0) return;
  event.preventDefault();
  const rows = [...(event.currentTarget as HTMLElement).querySelectorAll<HTMLElement>(selector)];
  const next = rows[rows.findIndex((row) => row.contains(event.target as Element)) + (direction ? 1 : -1)];
  next?.focus();
  return next;
}

interface TabsProps {
  readonly label: string;
  readonly tabs: ReadonlyArray<readonly [name: string, title: string]>;
  readonly current: string;
  readonly onChange: (name: string) => void;
}

export function Tabs({ label, tabs, current, onChange }: TabsProps) {
  const onKeyDown = (event: KeyboardEvent) => rove(event, "[role=tab]", ["ArrowLeft", "ArrowRight"])?.click();
  return (
    <div class="tx-tabs" role="tablist" aria-label={label} onKeyDown={onKeyDown}>
      {tabs.map(([name, title]) => (
        <button
          key={name}
          type="button"
          role="tab"
          aria-selected={name === current}
          tabIndex={name === current ? 0 : -1}
          onClick={() => onChange(name)}
        >
          {title}
        </button>
      ))}
    </div>
  );
}

/** A button that shows its children until one is clicked or the focus leaves. */
export function Menu({ icon, label, children }: { icon: IconName; label: string; children: ComponentChildren }) {
  const [open, setOpen] = useState(false);
  return (
    <details
      class="tx-menu"
      open={open}
      onToggle={(event) => setOpen(event.currentTarget.open)}
      onFocusOut={(event) => event.currentTarget.contains(event.relatedTarget as Element) || setOpen(false)}
      onKeyDown={(event) => (event.key === "Escape" ? setOpen(false) : rove(event, "summary, button"))}
      onClick={(event) => (event.target as Element).closest("button") && setOpen(false)}
    >
      <summary class="tx-tool" title={label} aria-label={label}>
        <Icon name={icon} />
      </summary>
      <div class="tx-float" tabIndex={-1}>
        {children}
      </div>
    </details>
  );
}

/** Scrolls a row into its list's view. `scrollIntoView` would move the notebook too. */
export function keepInView(row: HTMLElement | null): void {
  const list = row?.closest(".tx-scroll");
  if (!row || !list) return;
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) list.scrollTop += inner.top - outer.top - outer.height / 2;
}
