// The path of open boxes around the view, since their headings and a repeat's buttons are often off screen.

import type { Controller } from "../controller";
import { useChanges } from "../hooks";
import { IconButton } from "../panels/Icon";
import type { Camera } from "./camera";

/** The innermost open box in the middle of the view. */
function middleOf({ scene }: Controller, { seen }: Camera): string | undefined {
  const [across, down] = [seen.x + seen.width / 2, seen.y + seen.height / 2];
  return [...(scene?.boxes.values() ?? [])].findLast(
    ({ inside, x, y, width, height }) => inside && x < across && across < x + width && y < down && down < y + height,
  )?.node.key;
}

export function Breadcrumbs({ view, camera }: { view: Controller; camera: Camera | null }) {
  useChanges(camera);
  const { source, state, scene } = view;
  const here = state.selection ?? (camera && middleOf(view, camera));
  const node = here && source.nodes.get(here);
  const path = [view.overview.root, ...(node ? [...source.around(here), node] : [])];
  const memberOf = (key: string) => scene?.boxes.get(key)?.inside?.member;
  const repeat = path.findLast(({ key }) => memberOf(key) !== undefined);
  return (
    <div class="tx-where">
      <nav class="tx-crumbs" aria-label="Breadcrumbs">
        <div>
          {path.map(({ key, label }) => (
            <button
              key={key}
              type="button"
              title={label}
              aria-current={key === state.selection ? "location" : undefined}
              onClick={() => view.goTo(key)}
            >
              {label}
            </button>
          ))}
        </div>
      </nav>
      {repeat && (
        <>
          <IconButton icon="back" label={`Previous of ${repeat.label}`} onClick={() => view.step(repeat.key, -1)} />
          <small>
            {(memberOf(repeat.key) ?? 0) + 1} of {repeat.children}
          </small>
          <IconButton icon="chevron" label={`Next of ${repeat.label}`} onClick={() => view.step(repeat.key, 1)} />
        </>
      )}
    </div>
  );
}
