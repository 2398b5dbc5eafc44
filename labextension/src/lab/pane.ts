// A Lumino widget that holds one view at a time.

import { Widget } from "@lumino/widgets";
import type { Views } from "../widget/hub";

/** The viewer is large, so it is fetched when the first view needs it. */
export const loadViews = (): Promise<Views> => import("../widget/views");

export class Pane extends Widget {
  private lifetime = new AbortController();

  constructor() {
    super();
    this.addClass("explorer-pane");
  }

  /** Ends the present view and draws another. */
  async draw(paint: (views: Views, element: HTMLElement, signal: AbortSignal) => Promise<void>): Promise<void> {
    this.lifetime.abort();
    this.lifetime = new AbortController();
    const { signal } = this.lifetime;
    await paint(await loadViews(), this.node, signal);
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }

  override dispose(): void {
    this.lifetime.abort();
    super.dispose();
  }
}
