// Draws a notebook output, and keeps the view in step with the widget whenever a kernel holds that widget.

import type { Place, ViewState } from "../viewer";
import { Archive, mount, mountComparison, mountTables, prepare, showRefusal, unpack, unpackContrast } from "../viewer";
import type { Answer, Content, Output } from "../viewer/wire";
import { follow, type Host } from "./hub";
import type { Link } from "./link";

/** The viewer without a widget around it, which the browser tests and the benchmark drive. */
export * as viewer from "../viewer";

const OUTPUT_VERSION = 1;

/** The last view of each cell's trace, and the boxes that were open in it at first. */
const earlier = new Map<string, { state: ViewState; first: readonly string[] }>();

/** A new run keeps what the user opened and closed. What is new in it opens as it would have anyway. */
function inheritedState(place: string, first: readonly string[]): ViewState | null {
  const old = earlier.get(place);
  if (!old) return null;
  const open = new Set([...old.state.open, ...first.filter((key) => !old.first.includes(key))]);
  return { ...old.state, open: [...open], selection: null };
}

export async function show(element: HTMLElement, output: Output, host: Host): Promise<void> {
  await drawOrShowError(element, host, () => {
    if (output.version > OUTPUT_VERSION) {
      throw new Error("A newer jupyter-torch-explorer saved this output. Upgrade to see it, or run the cell again.");
    }
    const draw = { trace: showTrace, comparison: showComparison, model: showModel }[output.header?.kind];
    if (!draw) throw new Error("This saved output is damaged. Run the cell again.");
    return draw(element, output, host);
  });
}

/** Draws the text of a `.explorer.json` file. */
export async function showFile(element: HTMLElement, text: string, host: Host): Promise<void> {
  await drawOrShowError(element, host, async () => {
    prepare();
    element.replaceChildren(Object.assign(document.createElement("p"), { textContent: "Reading the file…" }));
    const archive = new Archive(async () => ({ kind: "file", pieces: [text] }), host.signal);
    const snapshot = await archive.opening();
    if (clearIfOpen(element, host)) mount(element, { ...host, snapshot, kernel: archive });
  });
}

async function drawOrShowError(element: HTMLElement, host: Host, draw: () => Promise<void>): Promise<void> {
  try {
    await draw();
  } catch (error) {
    if (clearIfOpen(element, host)) showRefusal(element, error);
  }
}

/** Empties the element, unless the view was closed while its data was being read. */
function clearIfOpen(element: HTMLElement, { signal }: Host): boolean {
  if (!signal.aborted) element.replaceChildren();
  return !signal.aborted;
}

function listen(link: Link, event: string, until: AbortSignal, listener: (message: Answer | Content) => void): void {
  const slot = listener as () => void;
  link.model.on(event, slot);
  until.addEventListener("abort", () => link.model.off(event, slot));
}

async function showTrace(element: HTMLElement, output: Output, host: Host): Promise<void> {
  const { header, place = header.id } = output;
  const saved = await unpack(output.packed);
  const lastSeen = output.statuses ? await unpack(output.statuses) : saved;
  if (!clearIfOpen(element, host)) return;
  let link: Link | null = null;
  let selection = saved.overview.selection ?? null;
  const first = saved.overview.open ?? [];

  const identified = (site: Place): Place => ({ ...site, run: saved.cells?.find(({ name }) => name === site.file) });
  const onJump = host.onJump && ((site: Place) => host.onJump?.(identified(site)));
  const announce = async (key: string | null) => {
    const details = key === null ? null : await viewer.describe(key);
    if (key === selection) host.onSelect?.(details, onJump);
  };
  const onState = (state: ViewState) => {
    earlier.set(place, { state, first });
    if (state.selection === selection) return;
    selection = state.selection;
    link?.model.set("selection", selection);
    link?.model.save_changes();
    if (host.onSelect) void announce(selection);
  };
  const viewer = mount(element, { ...host, snapshot: saved, state: inheritedState(place, first), onState, onJump });
  if (output.statuses != null) viewer.setStatuses(Object.fromEntries(lastSeen.stale ?? []));

  follow(header.id, host.signal, (next, until) => {
    link = next;
    viewer.setKernel(next);
    if (!next) return;
    const { model } = next;
    const traits = {
      selection: () => viewer.select(model.get("selection") ?? null),
      _stale: () => viewer.setStatuses(model.get("_stale") ?? {}),
      _overlay: () => viewer.setOverlay(model.get("_overlay") ?? null),
    };
    for (const [name, apply] of Object.entries(traits)) listen(next, `change:${name}`, until, apply);
    traits._stale();
    if (model.get("_overlay")) traits._overlay();
    if (model.get("selection") != null) traits.selection();
    else if (selection !== null) {
      // The user clicked before the kernel was reached.
      model.set("selection", selection);
      model.save_changes();
    }
  });
}

async function showComparison(element: HTMLElement, output: Output, host: Host): Promise<void> {
  const comparison = await unpackContrast(output.packed);
  if (clearIfOpen(element, host)) mountComparison(element, { ...host, comparison });
}

async function showModel(element: HTMLElement, { header, packed }: Output, host: Host): Promise<void> {
  const read = async (text: string) => (await unpack(text)).tables ?? [];
  const tables = await read(packed);
  if (!clearIfOpen(element, host)) return;
  const viewer = mountTables(element, { ...host, title: header.title, tables });
  let updates = Promise.resolve();
  // One at a time, so that a large update cannot overtake a later one.
  const update = (text: string) => {
    updates = updates.then(async () => viewer.update({ tables: await read(text) }));
  };
  follow(header.id, host.signal, (link, until) => {
    viewer.update({ live: link !== null });
    if (!link) return;
    listen(link, "msg:custom", until, (message) => message.type === "content" && update(message.packed));
    link.request({ type: "content" }).then(update, () => {}); // a failure means that the view stays as saved
  });
}
