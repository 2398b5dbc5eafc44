// What a host (a widget, a lab tab, a page) gives a viewer, and what it gets back.

import type { Kernel, Statuses } from "./source";
import type { ViewState } from "./state";
import type { CellRun, Contrast, Details, Overlay, Site, Snapshot, Table } from "./wire";

export interface Lifetime {
  /** Aborting it removes the view and frees its worker. */
  readonly signal?: AbortSignal;
  /** Take the element's whole height, as in a tab or a page, in place of a notebook output's. */
  readonly fill?: boolean;
}

/** A line of a cell, or the cell that defined `variable`. `run` tells which cell it is, whatever its number is now. */
export interface Place extends Site {
  readonly variable?: string;
  readonly run?: CellRun;
}

export interface Options extends Lifetime {
  readonly snapshot: Snapshot;
  readonly kernel?: Kernel | null;
  /** An earlier view's state. Keys that this trace lacks are ignored. */
  readonly state?: Partial<ViewState> | null;
  /** Called after each change of the state, the selection included. */
  readonly onState?: (state: ViewState) => void;
  /** Shows a line of a cell (`file` is `cell 4`). Without it, source lines are not links. */
  readonly onJump?: (place: Place) => void;
  readonly onOpenInTab?: () => void;
}

export interface Viewer {
  /** Selects a box, opens those around it and brings it into view. */
  select(key: string | null): void;
  /** A box's details. Without a kernel they may hold only the node, and for an unknown key they are null. */
  describe(key: string): Promise<Details | null>;
  setStatuses(stale: Statuses): void;
  setOverlay(overlay: Overlay | null): void;
  setKernel(kernel: Kernel | null): void;
}

export interface ComparisonOptions extends Lifetime, Pick<Options, "onOpenInTab"> {
  readonly comparison: Contrast;
}

export interface TablesOptions extends Lifetime {
  readonly title: string;
  /** One named `history` (step, name, grad_norm, update_ratio) is drawn as a sparkline per parameter. */
  readonly tables: ReadonlyArray<readonly [string, Table]>;
  readonly live?: boolean;
}

export interface TablesViewer {
  /** Replaces the data, and keeps the tab, the order, the filter and the scroll position. */
  update(changes: Partial<Pick<TablesOptions, "tables" | "live">>): void;
}
