// The views of traces in this JupyterLab: outputs, tabs, what is selected, and when the kernel may free one.

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import type { Place } from "../viewer";
import type { Details, Output } from "../viewer/wire";
import type { Host } from "../widget/hub";
import { hub, MIME_TYPE } from "../widget/hub";
import { icon } from "./icon";
import { jump, shownIn } from "./notebook";
import { Pane } from "./pane";
import { forget, upToDate } from "./saving";

/** A trace is released only after this delay, since moving a cell removes its output and then makes it again. */
const RELEASE_DELAY_MS = 1000;

/** A view beside its notebook, with the output that it follows. */
type Tab = Pane & { readonly origin: { readonly path: string; readonly place: string } };

interface Selected {
  readonly id: string;
  readonly details: Details;
  readonly onJump: Host["onJump"];
}

export class Workbench {
  /** The box that was last selected in any view. */
  selected: Selected | null = null;
  /** Sends `selected`. */
  readonly events = new EventTarget();
  private readonly showing = new Map<Pane, Output>();
  readonly tabs = new WidgetTracker<Tab>({ namespace: "torch-explorer-tabs" });

  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly notebooks: INotebookTracker,
    /** Notebook 7 has room for one document only. */
    readonly hasTabs: boolean,
  ) {}

  renderer(): IRenderMime.IRenderer {
    const pane = new Pane();
    const renderModel = async ({ data }: IRenderMime.IMimeModel) => {
      const output = data[MIME_TYPE] as unknown as Output;
      // Saving rewrites the output with what the view already shows, so the view need not be drawn again.
      const drawn = this.showing.get(pane);
      if (drawn && drawn.header?.id === output.header?.id && upToDate(drawn).packed === upToDate(output).packed) return;
      await this.show(pane, output, this.actions(pane.node, output));
    };
    return Object.assign(pane, { renderModel });
  }

  /** What a view can do because `element` is in a notebook. */
  actions(element: HTMLElement, output: Output): Omit<Host, "signal"> {
    const inNotebook = (act: (notebook: NotebookPanel) => void) => {
      const notebook = this.notebooks.find(({ node }) => node.contains(element)) ?? this.notebooks.currentWidget;
      if (notebook) act(notebook);
    };
    return {
      onJump: (site) => inNotebook((notebook) => this.jump(notebook, site)),
      onOpenInTab: this.hasTabs ? () => inNotebook((notebook) => this.openTab(notebook, output)) : undefined,
    };
  }

  private jump(notebook: NotebookPanel, site: Place): void {
    this.shell.activateById(notebook.id);
    void jump(notebook, site);
  }

  /** Shows an output beside its notebook. When its cell is run again, the tab shows the new trace. */
  openTab(notebook: NotebookPanel, output: Output): void {
    const open = this.tabs.find((tab) => this.showing.get(tab)?.header.id === output.header.id);
    const tab = open ?? this.newTab(notebook, output);
    this.shell.activateById(tab.id);
  }

  /** Opens a tab again after a reload, if its notebook is open and still has an output in that place. */
  async reopenTab(path: string, place: string): Promise<void> {
    const notebook = this.notebooks.find(({ context }) => context.path === path);
    await notebook?.context.ready;
    const shown = notebook && shownIn(notebook).find(({ output }) => output.place === place);
    if (shown) this.newTab(notebook, shown.output);
  }

  private newTab(notebook: NotebookPanel, first: Output): Pane {
    const tab = Object.assign(new Pane(), { origin: { path: notebook.context.path, place: first.place ?? "" } });
    tab.id = `explorer-tab-${Math.random().toString(36).slice(2)}`;
    Object.assign(tab.title, { icon, closable: true });
    const host = { fill: true, onJump: (site: Place) => this.jump(notebook, site) };
    const catchUp = () => {
      const here = shownIn(notebook).flatMap(({ output }) => (output.place === first.place ? [output] : []));
      const id = this.showing.get(tab)?.header.id;
      if (here[0] && !here.some(({ header }) => header.id === id)) void this.show(tab, here[0], host);
    };
    notebook.content.modelContentChanged.connect(catchUp, tab);
    void this.tabs.add(tab);
    this.shell.add(tab, "main", { mode: "split-right", ref: notebook.id });
    void this.show(tab, first, host);
    return tab;
  }

  private show(pane: Pane, output: Output, host: Omit<Host, "signal">): Promise<void> {
    const id = output.header?.id;
    pane.title.label = output.header?.title ?? "";
    const onSelect = (details: Details | null, onJump: Host["onJump"]) => {
      this.selected = details && { id, details, onJump };
      this.events.dispatchEvent(new Event("selected"));
    };
    return pane.draw(async ({ show }, element, signal) => {
      if (!signal.aborted) {
        this.showing.set(pane, output);
        signal.addEventListener("abort", () => {
          this.showing.delete(pane);
          setTimeout(() => this.releaseIfUnseen(id), RELEASE_DELAY_MS);
        });
      }
      await show(element, upToDate(output), { ...host, signal, onSelect });
    });
  }

  /** A closed notebook's links have ended by now, so its traces stay in the kernel for when it is opened again. */
  private releaseIfUnseen(id: string): void {
    const drawn = [...this.showing.values()].some(({ header }) => header?.id === id);
    const stored = this.notebooks.find((notebook) => shownIn(notebook).some(({ output }) => output.header.id === id));
    if (drawn || stored) return;
    hub.links.get(id)?.release();
    forget(id);
  }
}
