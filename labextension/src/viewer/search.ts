// Search over the boxes that the browser holds. It answers at once, also while the kernel is busy or gone.

import type { Source } from "./source";
import type { Hit } from "./wire";

export const MOST_HITS = 200;

const squeezed = (text: string) => text.toLowerCase().replace(/,\s+/g, ",");

/** `/pattern/` is a regular expression; otherwise every word must occur. Throws on a bad pattern. */
export function matcher(query: string): (fields: readonly string[]) => boolean {
  const pattern = /^\/(.+)\/$/.exec(query.trim())?.[1];
  if (pattern) {
    const expression = new RegExp(pattern, "i");
    return (fields) => fields.some((field) => expression.test(field));
  }
  const words = squeezed(query).split(/\s+/).filter(Boolean);
  return (fields) => {
    const text = squeezed(fields.join("\n"));
    return words.length > 0 && words.every((word) => text.includes(word));
  };
}

export function localSearch(source: Source, query: string): Hit[] {
  const matches = matcher(query);
  const hits: Hit[] = [];
  for (const level of source.levels.values()) {
    const shapes = new Map((level.edges ?? []).map((edge) => [edge.source, edge.label]));
    for (const { key, kind, label, caption = "", dtype } of level.nodes) {
      const details = source.details.get(key);
      const made = details?.outputs?.map((tensor) => tensor.meta) ?? [`${dtype ?? ""}${shapes.get(key) ?? ""}`];
      if (!matches([label, caption, kind === "module" ? (details?.module ?? "") : "", ...made])) continue;
      const path = source.around(key).map((box) => ({ key: box.key, label: box.label }));
      if (hits.push({ key, label, caption, path }) === MOST_HITS) return hits;
    }
  }
  return hits;
}
