// The whole picture in small, and which part of it is on screen. A press or a drag goes there.

import { useMemo } from "preact/hooks";
import { useChanges } from "../hooks";
import type { Rect, Scene } from "../layout/scene";
import type { Camera } from "./camera";

const [WIDEST, TALLEST, NARROWEST] = [96, 132, 24];

const outline = ({ x, y, width, height }: Rect) => `M${x} ${y}h${width}v${height}h${-width}z`;

export function Minimap({ scene, camera, selection }: { scene: Scene; camera: Camera; selection: string | null }) {
  useChanges(camera);
  const { width, height } = scene.root;
  const closed = useMemo(
    () => [...scene.boxes.values()].map((box) => (box.inside ? "" : outline(box))).join(""),
    [scene],
  );
  const seen = camera.seen;
  if (seen.x < 2 && seen.y < 2 && seen.x + seen.width > width - 2 && seen.y + seen.height > height - 2) return null;
  const [scale, selected] = [Math.min(WIDEST / width, TALLEST / height), scene.boxes.get(selection ?? "")];
  const onPointer = (event: PointerEvent) => {
    const map = event.currentTarget as Element;
    if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
    if (!map.hasPointerCapture(event.pointerId)) return;
    const area = map.getBoundingClientRect();
    camera.lookAt(((event.clientX - area.x) / area.width) * width, ((event.clientY - area.y) / area.height) * height);
  };
  return (
    <div class="tx-float tx-minimap">
      <svg
        role="presentation"
        viewBox={`0 0 ${width} ${height}`}
        preserveAspectRatio="none"
        style={{ width: Math.max(NARROWEST, width * scale), height: Math.max(NARROWEST, height * scale) }}
        onPointerDown={onPointer}
        onPointerMove={onPointer}
      >
        <path d={closed} />
        {selected && !selected.inside && <path class="tx-here" d={outline(selected)} />}
        <path class="tx-seen" d={outline(seen)} />
      </svg>
    </div>
  );
}
