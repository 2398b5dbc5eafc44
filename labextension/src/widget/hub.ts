// The hub: the state that the widgets' loaders and the lab extension share. anywidget evaluates the loader anew for
// each widget, so the hub lives on the page's global object.

import type { Options } from "../viewer";
import type { Details, Output } from "../viewer/wire";
import type { Link } from "./link";

export const MIME_TYPE = "application/vnd.torch-explorer+json";
export const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";

export interface Host extends Pick<Options, "fill" | "onJump" | "onOpenInTab"> {
  readonly signal: AbortSignal;
  /** Called with the view's own `onJump`, which can find the cells that the details name. */
  readonly onSelect?: (details: Details | null, onJump: Options["onJump"]) => void;
}

/** What views.ts exports. It is large, so it is loaded only when something is shown. */
export interface Views {
  show(element: HTMLElement, output: Output, host: Host): Promise<void>;
  showFile(element: HTMLElement, text: string, host: Host): Promise<void>;
}

interface Hub {
  /** The widgets that a kernel holds now, by id. */
  readonly links: Map<string, Link>;
  /** Sends `links` after each change to them. */
  readonly events: EventTarget;
  /** Gives the viewer: set by the extension, or else by the first loader that asks its kernel for it. */
  views?: (() => Promise<Views>) | undefined;
  /** What the extension adds to a view in a notebook. */
  actions?: (element: HTMLElement, output: Output) => Omit<Host, "signal">;
}

// The extension and a kernel may come from different releases. Raise the number if they no longer fit together.
const KEY = Symbol.for("jupyter-torch-explorer/1");
const page = globalThis as { [KEY]?: Hub };
page[KEY] ??= { links: new Map(), events: new EventTarget() };
export const hub = page[KEY];

export function register(id: string, link: Link): void {
  hub.links.get(id)?.end();
  hub.links.set(id, link);
  link.signal.addEventListener("abort", () => {
    hub.links.delete(id);
    hub.events.dispatchEvent(new Event("links"));
  });
  hub.events.dispatchEvent(new Event("links"));
}

/** Calls `listener` with a widget's link now, and again when it changes. The signal lasts until the next call. */
export function follow(id: string, signal: AbortSignal, listener: (link: Link | null, until: AbortSignal) => void) {
  let current: { link: Link | null; turn: AbortController } | undefined;
  const check = () => {
    const link = hub.links.get(id) ?? null;
    if (link === current?.link) return;
    current?.turn.abort();
    current = { link, turn: new AbortController() };
    listener(link, current.turn.signal);
  };
  hub.events.addEventListener("links", check, { signal });
  signal.addEventListener("abort", () => current?.turn.abort());
  check();
}
