// Search over the boxes that the browser holds. It answers at once, also while the kernel is busy or gone.

import type { Source } from "./source";
import type { Details, Hit, Level, Link, Node } from "./wire";

export const MOST_HITS = 200;

const squeezed = (text: string) => text.toLowerCase().replaceAll(", ", ",");

/** `/pattern/` is a regular expression; otherwise every word must occur. Throws on a bad pattern. */
function matcher(query: string): (text: string) => boolean {
  const pattern = /^\/(.+)\/$/.exec(query.trim())?.[1];
  if (pattern) {
    const expression = new RegExp(pattern, "im");
    return (text) => expression.test(text);
  }
  const words = squeezed(query).split(/\s+/).filter(Boolean);
  return (text) => {
    const plain = squeezed(text);
    return words.length > 0 && words.every((word) => plain.includes(word));
  };
}

/** A line each for a box's names, its operator, and the tensors that it gives. */
function textOf(
  { key, kind, label, caption = "", children }: Node,
  details: Details | undefined,
  leaving = "",
): string {
  const operator = details?.attributes?.find(([name]) => name === "operator")?.[1] ?? "";
  const outputs = kind === "module" || !children ? (details?.outputs ?? []) : [];
  const path = kind === "module" ? (details?.module ?? key) : "";
  return [label, caption, path, operator, leaving, ...outputs.map(({ meta }) => meta)].join("\n");
}

/** The first matches, in running order. */
export function localSearch(source: Source, query: string): Hit[] {
  const matches = matcher(query);
  const hits: Hit[] = [];
  const visit = (level: Level | undefined, path: readonly Link[]) => {
    const leaving = new Map(
      level?.edges?.filter((edge) => (edge.count ?? 1) === 1).map((edge) => [edge.source, edge.label]),
    );
    for (const node of level?.nodes ?? []) {
      const { key, label, caption = "" } = node;
      if (hits.length === MOST_HITS) return;
      if (matches(textOf(node, source.details.get(key), leaving.get(key)))) hits.push({ key, label, caption, path });
      if (node.children) visit(source.levels.get(key), [...path, { key, label }]);
    }
  };
  visit(source.levels.get(""), []);
  return hits;
}
