// The graph's pane: the picture, the camera on it, and what floats above it.

import type { RefObject } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { colouringOf } from "../colouring";
import type { Controller, Move } from "../controller";
import { classes } from "../format";
import { useSize } from "../hooks";
import type { Scene } from "../layout/scene";
import { neighbours } from "../neighbours";
import { IconButton } from "../panels/Icon";
import type { Hit } from "../wire";
import { Breadcrumbs } from "./Breadcrumbs";
import { Camera } from "./camera";
import { FurtherDown, Legend, Status } from "./Floating";
import { actionFor } from "./keys";
import { Minimap } from "./Minimap";
import { FrameView, type Marks } from "./Picture";

function hitCounts(hits: readonly Hit[]): Marks["hits"] {
  const counts = new Map(hits.map(({ key }) => [key, { own: true, inside: 0 }]));
  for (const { key } of hits.flatMap((hit) => hit.path)) {
    counts.set(key, { own: counts.get(key)?.own ?? false, inside: (counts.get(key)?.inside ?? 0) + 1 });
  }
  return counts;
}

function useMarks(view: Controller): Marks {
  const { scene, overlay, hits, trail, loading } = view;
  const { selection, colouring: name } = view.state;
  const colouring = useMemo(() => {
    const closed = [...(scene?.boxes.values() ?? [])].filter((box) => !box.inside).map((box) => box.node);
    return colouringOf(name, overlay, closed, view.source.nodes.values());
  }, [view, scene, name, overlay]);
  return useMemo(
    () => ({
      selection,
      neighbours: scene ? neighbours(scene, selection) : new Map(),
      hits: hitCounts(hits),
      trail: view.trailBoxes(),
      colouring,
      loading,
      waiting: view.source.waiting,
    }),
    [view, scene, selection, hits, trail, colouring, loading.size],
  );
}

/** Carries out the controller's moves, and follows the pane's size. */
function useCamera(svg: RefObject<SVGSVGElement>, { scene, move }: Controller, onIdleWheel: () => void): Camera | null {
  const last = useRef<{ scene: Scene; move: Move | null; width: number; height: number } | null>(null);
  const [camera, setCamera] = useState<Camera | null>(null);
  const size = useSize(svg);
  useLayoutEffect(() => {
    const surface = svg.current as SVGSVGElement;
    setCamera(new Camera(surface, surface.firstElementChild as SVGGElement, onIdleWheel));
  }, []);
  useLayoutEffect(() => {
    if (!camera || !scene || size.width === 0) return;
    // A notebook lays an output out in steps, so the first view follows the size until the user takes over.
    const again = move?.kind === "start" && !camera.touched;
    const before = last.current;
    if (before) camera.resized(size.width - before.width, size.height - before.height);
    if (move && (move !== before?.move || again)) camera.perform(move, scene, before?.scene ?? null);
    last.current = { scene, move, ...size };
  }, [camera, scene, move, size]);
  return camera;
}

function useInput(view: Controller, camera: Camera | null) {
  // A double click that began on a box's arrow has already opened it.
  const beganOnControl = useRef(false);
  const onClick = (event: MouseEvent) => {
    const target = event.target as Element;
    const key = target.closest("[data-node]")?.getAttribute("data-node") ?? null;
    const action = target.closest("[data-action]")?.getAttribute("data-action");
    const [box, first] = [view.scene?.boxes.get(key ?? ""), event.detail % 2 === 1 || event.detail === 0];
    if (first) beganOnControl.current = Boolean(action);
    if (key === null || !box) view.select(null);
    else if (action === "next" || action === "previous") view.step(key, action === "next" ? 1 : -1, true);
    else if (first && action === "toggle") view.toggle(key);
    else if (first && action === "unfold") view.unfold(key);
    else if (first) view.select(key);
    else if (!beganOnControl.current) view.toggle(key, camera?.offsetIn(box, event.clientX));
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const action = camera && actionFor(event, view, camera);
    if (!action) return;
    event.preventDefault();
    action();
  };
  return { onClick, onKeyDown };
}

export function Canvas({ view, legend = true }: { view: Controller; legend?: boolean }) {
  const svg = useRef<SVGSVGElement>(null);
  const [hinted, setHinted] = useState(false);
  const { scene } = view;
  const marks = useMarks(view);
  const camera = useCamera(svg, view, () => setHinted(true));
  const input = useInput(view, camera);
  const picture = useMemo(() => scene && <FrameView frame={scene.root} marks={marks} />, [scene, marks]);
  const colouring = legend && marks.colouring;
  return (
    <div class="tx-canvas" onPointerEnter={() => view.engine.warm()} onPointerLeave={() => setHinted(false)}>
      <Breadcrumbs view={view} camera={camera} />
      <div
        class="tx-surface"
        role="application"
        aria-label="Graph"
        aria-busy={view.progress !== null}
        // biome-ignore lint/a11y/noNoninteractiveTabindex: an application takes the keyboard
        tabIndex={0}
        onFocus={() => setHinted(false)}
        {...input}
      >
        <svg ref={svg} class={classes("tx-picture", marks.colouring && "tx-coloured")} role="presentation">
          <g>{picture}</g>
        </svg>
      </div>
      <span class="tx-unseen" aria-live="polite">
        {marks.selection && view.source.nodes.get(marks.selection)?.label}
      </span>
      {scene?.boxes.size === 0 && <p class="tx-empty">No tensor work was recorded.</p>}
      {hinted && <p class="tx-float tx-hint">Click to scroll the graph. Ctrl + wheel zooms.</p>}
      {colouring ? <Legend colouring={colouring} /> : camera && <FurtherDown view={view} camera={camera} />}
      {scene && camera && <Minimap scene={scene} camera={camera} selection={marks.selection} />}
      <Status view={view} />
      <div class="tx-float tx-zoom">
        <IconButton icon="plus" label="Zoom in" onClick={() => camera?.zoomBy(1.25)} />
        <IconButton icon="minus" label="Zoom out" onClick={() => camera?.zoomBy(0.8)} />
        <IconButton icon="home" label="Back to the first view" onClick={() => view.reset()} />
        <IconButton icon="fit" label="Fit to view" onClick={() => scene && camera?.fit(scene)} />
      </div>
    </div>
  );
}
