// Pan and zoom, by hand and on request.

import { type Selection, select } from "d3-selection";
import { type D3ZoomEvent, type ZoomBehavior, type ZoomTransform, zoom, zoomIdentity } from "d3-zoom";
import { clamp } from "../collections";
import type { Move } from "../controller";
import type { Box, Rect, Scene } from "../layout/scene";
import { Observable } from "../observable";

const ZOOM_RANGE: [number, number] = [0.02, 3];
/** Below this, a first view would be too small to read. */
const READABLE = 0.85;
/** A first view is made this small only if all of the picture then shows. */
const LEGIBLE = 0.7;
/** A picture of at most this many boxes is shown whole. If no box is open, inputs and outputs may double the number. */
const SMALL = 16;
const MARGIN = 14;

/** The translation along one axis that centres a span, but leaves no empty space while part of the picture is cut off. */
export function framed(view: number, total: number, start: number, length: number): number {
  if (total <= view) return (view - total) / 2;
  const wish = length > view - 2 * MARGIN ? MARGIN - start : (view - length) / 2 - start;
  return clamp(wish, view - total, 0);
}

export class Camera extends Observable {
  private view: ZoomTransform = zoomIdentity;
  private readonly behaviour: ZoomBehavior<SVGSVGElement, unknown>;
  private readonly surface: Selection<SVGSVGElement, unknown, null, undefined>;
  /** Whether the user has moved it, or changed the picture, since the first view. */
  touched = false;

  constructor(
    private readonly svg: SVGSVGElement,
    private readonly stage: SVGGElement,
    onIdleWheel: () => void,
  ) {
    super();
    this.behaviour = zoom<SVGSVGElement, unknown>()
      .scaleExtent(ZOOM_RANGE)
      .clickDistance(4)
      .extent(() => [[0, 0], this.size])
      .filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
      .wheelDelta((event) => clamp(-event.deltaY * (event.deltaMode ? 0.1 : 0.01), -0.35, 0.35))
      .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<SVGSVGElement, unknown>) => {
        if (sourceEvent) this.setGliding(false);
        this.touched ||= Boolean(sourceEvent);
        this.view = transform;
        stage.style.transform = `translate(${transform.x}px,${transform.y}px) scale(${transform.k})`;
        this.notify();
      });
    this.surface = select(svg).call(this.behaviour).on("dblclick.zoom", null);
    const onWheel = (event: WheelEvent) => {
      if (event.ctrlKey || event.metaKey) return event.preventDefault();
      // The wheel belongs to the notebook until the viewer has the focus.
      if (!svg.closest(".tx")?.matches(":focus-within, .tx-fill, :fullscreen")) return onIdleWheel();
      event.preventDefault();
      const unit = event.deltaMode ? -16 : -1;
      const [dx, dy] = event.shiftKey && !event.deltaX ? [event.deltaY, 0] : [event.deltaX, event.deltaY];
      this.pan(unit * dx, unit * dy, false);
    };
    this.surface.on("wheel.pan", onWheel, { passive: false });
  }

  private get size(): [number, number] {
    return [this.svg.clientWidth, this.svg.clientHeight];
  }

  /** The part of the picture that is on screen. */
  get seen(): Rect {
    const [[x, y], [width, height]] = [this.view.invert([0, 0]), this.size];
    return { x, y, width: width / this.view.k, height: height / this.view.k };
  }

  /** Keeps the middle of the view in the middle when the pane has grown by this much. */
  resized(dx: number, dy: number): void {
    if (dx !== 0 || dy !== 0) this.pan(dx / 2, dy / 2, false);
  }

  lookAt(x: number, y: number): void {
    const [[width, height], { k }] = [this.size, this.view];
    this.go(width / 2 - k * x, height / 2 - k * y, k, false);
  }

  /** How far a point on the screen is from a box's left side, in the picture's units. */
  offsetIn(box: Rect, clientX: number): number {
    return this.view.invertX(clientX - this.svg.getBoundingClientRect().left) - box.x;
  }

  pan(dx: number, dy: number, glide = true): void {
    this.go(this.view.x + dx, this.view.y + dy, this.view.k, glide);
  }

  zoomBy(factor: number): void {
    this.touched = true;
    this.setGliding(true);
    this.behaviour.scaleBy(this.surface, factor);
  }

  fit({ root }: Scene): void {
    const [width, height] = this.size;
    const k = clamp(Math.min(width / root.width, height / root.height), ZOOM_RANGE[0], 1);
    this.go((width - k * root.width) / 2, (height - k * root.height) / 2, k, true);
  }

  perform(move: Move, scene: Scene, before: Scene | null): void {
    const box = scene.boxes.get(move.key ?? "");
    if (move.kind === "start") this.start(scene, box);
    else if (box && move.kind === "hold") this.hold(move, box, before?.boxes.get(move.key) ?? box);
    else if (box) this.show(scene, box, before);
  }

  /** Keeps a box's heading under the pointer. A box that opens past the right edge slides left as far as that allows. */
  private hold({ dx, fromRight }: { dx: number; fromRight?: boolean }, box: Rect, old: Rect): void {
    const { x, width } = this.seen;
    const overflow = Math.min(old.x + box.width + MARGIN - x - width, old.x - MARGIN - x);
    const slide = box.width > old.width ? Math.max(0, overflow) : 0;
    const [was, is] = fromRight ? [old.width, box.width] : [dx, Math.min(dx + slide, box.width - MARGIN)];
    this.pan(this.view.k * (old.x + was - box.x - is), this.view.k * (old.y - box.y), false);
  }

  private start(scene: Scene, focus?: Rect): void {
    const [width, height] = this.size;
    const fitting = Math.min(width / scene.root.width, height / scene.root.height, 1);
    // If the whole picture cannot be shown anyway, nothing is gained by making it smaller than its width asks.
    const work = [...scene.boxes.values()].filter(({ node }) => node.kind !== "input" && node.kind !== "output");
    const isSmall = work.length <= SMALL && scene.boxes.size <= (work.some((box) => box.inside) ? SMALL : 2 * SMALL);
    const scale = fitting < LEGIBLE && !isSmall ? clamp(width / scene.root.width, READABLE, 1) : fitting;
    const whole = focus ?? { ...scene.root, x: 0, y: 0 };
    // Of a box that is too wide, show the left side, where the titles are, unless the first thing in it is far off.
    const inner = [...scene.boxes.values()].filter((box) => !box.inside && box.y >= whole.y && box.x >= whole.x);
    const [first] = inner.sort((a, b) => a.y - b.y || a.x - b.x);
    const farOff = first && scale * whole.width > width && scale * (first.x + first.width - whole.x) > width;
    this.centre(scene, farOff ? { ...whole, x: first.x, width: first.width } : whole, scale, false);
    this.touched = false;
  }

  private show(scene: Scene, box: Box, before: Scene | null): void {
    const [width, height] = this.size;
    const [left, top] = this.view.apply([box.x, box.y]);
    const [right, bottom] = this.view.apply([box.x + box.width, box.y + box.height]);
    const inView = left >= 0 && top >= 0 && right <= width && bottom <= height;
    // A box that has just appeared is in view only by chance, and may be at the very edge.
    if (inView && this.view.k >= 0.5 && before?.boxes.has(box.node.key)) return;
    this.centre(scene, box, Math.max(this.view.k, READABLE), before === scene);
  }

  private centre({ root }: Scene, box: Rect, k: number, glide: boolean): void {
    const [width, height] = this.size;
    const x = framed(width, k * root.width, k * box.x, k * box.width);
    this.go(Math.round(x), Math.round(framed(height, k * root.height, k * box.y, k * box.height)), k, glide);
  }

  private go(x: number, y: number, k: number, glide: boolean): void {
    this.touched = true;
    this.setGliding(glide);
    this.behaviour.transform(this.surface, zoomIdentity.translate(x, y).scale(k));
  }

  private setGliding(gliding: boolean): void {
    this.stage.classList.toggle("tx-gliding", gliding);
  }
}
