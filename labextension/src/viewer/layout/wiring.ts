// Turns a level's edges into the lines to draw: parallel ones bundled, and each end given a port.
//
// A port joins a line outside an open box to the lines inside it. The parent names the ports, so both sides agree.

import { distinct, groupBy } from "../collections";
import type { Edge, Level } from "../wire";

export type Side = "in" | "out";
/** The port by which each tensor crosses a box's border. */
export type Border = Record<Side, Map<number, string>>;

export interface End {
  /** A child's key, or a generated name for a port on the border or for a tag. */
  readonly item: string;
  readonly kind: "box" | "border" | "tag";
  readonly port: string;
}

export interface Wire {
  readonly from: End;
  readonly to: End;
  readonly edges: readonly Edge[];
}

const MOST_SINGLE_PORTS = 4;
const MOST_SINGLE_TAGS = 2;

export const emptyBorder = (): Border => ({ in: new Map(), out: new Map() });
export const borderItem = (box: string, side: Side, port: string) => `${box}\n${side}\n${port}`;
const near = (edge: Edge, side: Side) => (side === "in" ? edge.target : edge.source);
const far = (edge: Edge, side: Side) => (side === "in" ? edge.source : edge.target);

/**
 * The level of a folded repeat, which shows only one member. That member's edges to its neighbours are led to the
 * repeat's border, through the ports of the first member's inputs and the last member's outputs.
 */
export function folded(level: Level, index: number, border: Border): [Level, Border] {
  const member = level.nodes[index];
  if (!member) return [level, border];
  const joined = { in: new Map(border.in), out: new Map(border.out) };
  const edges: Edge[] = [];
  for (const side of ["in", "out"] as const) {
    const at = (key?: string) => (level.edges ?? []).filter((edge) => near(edge, side) === key);
    const own = at(member.key);
    const spare = at(level.nodes.at(side === "in" ? 0 : -1)?.key).filter(
      (edge) => border[side].has(edge.tensor) && !own.some(({ tensor }) => tensor === edge.tensor),
    );
    for (const edge of own) {
      edges.push(side === "in" ? { ...edge, source: null } : { ...edge, target: null });
      if (far(edge, side) === null || edge.tag || edge.kind === "saved") continue;
      const alike = spare.findIndex(({ label }) => label === edge.label);
      const [standIn] = spare.splice(Math.max(0, alike), 1);
      if (standIn) joined[side].set(edge.tensor, border[side].get(standIn.tensor) as string);
    }
  }
  return [{ key: level.key, nodes: [member], edges }, joined];
}

type RoutedEdge = { from: End; to: End; edge: Edge };

function linksOf(level: Level, border: Border, opened: ReadonlyMap<string, Level>): RoutedEdge[] {
  const edges = level.edges ?? [];
  const end = (edge: Edge, side: Side): End | undefined => {
    const key = far(edge, side);
    if (key !== null) return { item: key, kind: "box", port: "" };
    const port = edge.kind === "saved" ? undefined : border[side].get(edge.tensor);
    return port === undefined ? undefined : { item: borderItem(level.key, side, port), kind: "border", port };
  };
  const tagged = groupBy(
    edges.filter((edge) => edge.tag),
    (edge) => edge.target,
  );
  const lined = new Set(edges.filter((edge) => !edge.tag && edge.kind !== "saved").map((edge) => edge.tensor));
  return edges.flatMap((edge) => {
    const [from, to] = [end(edge, "in"), end(edge, "out")];
    if (edge.source === edge.target) return [];
    if (!edge.tag) return from && to ? [{ from, to, edge }] : [];
    const crowded = (tagged.get(edge.target)?.length ?? 0) > MOST_SINGLE_TAGS;
    const tag = (at: string, name: number | string): End => ({ item: `${at}\ntag\n${name}`, kind: "tag", port: "" });
    const inside = opened.get(edge.target ?? "")?.edges?.some((inner) => inner.tensor === edge.tensor && inner.tag);
    return [
      ...(to?.kind === "box" && !inside ? [{ from: tag(to.item, crowded ? "all" : edge.tensor), to, edge }] : []),
      ...(from?.kind === "box" && !lined.has(edge.tensor) ? [{ from, to: tag(from.item, edge.tensor), edge }] : []),
    ];
  });
}

/** Tensors that go to the same places share a port, unless an open box has so few that each can have its own. */
function assignPorts(links: RoutedEdge[], side: Side, borders: Map<string, Border>): void {
  const [own, other] = side === "in" ? (["to", "from"] as const) : (["from", "to"] as const);
  const flowing = links.filter((link) => link[own].kind === "box" && link.edge.kind !== "saved");
  for (const [key, atBox] of groupBy(flowing, (link) => link[own].item)) {
    const byTensor = groupBy(atBox, (link) => link.edge.tensor);
    const single = borders.has(key) && byTensor.size <= MOST_SINGLE_PORTS;
    const ports = new Map<string, string>();
    for (const [tensor, uses] of byTensor) {
      const places = single ? String(tensor) : distinct(uses.map((link) => link[other].item)).join("\t");
      const port = ports.get(places) ?? `p${ports.size}`;
      ports.set(places, port);
      borders.get(key)?.[side].set(tensor, port);
      for (const link of uses) link[own] = { ...link[own], port };
    }
  }
}

/** The wires of a level, and the border of each of its `opened` children. */
export function wiring(level: Level, border: Border, opened: ReadonlyMap<string, Level>) {
  const borders = new Map([...opened.keys()].map((key) => [key, emptyBorder()]));
  const links = linksOf(level, border, opened);
  assignPorts(links, "in", borders);
  assignPorts(links, "out", borders);
  const bundles = groupBy(links, ({ from, to, edge }) =>
    [from.item, from.port, to.item, to.port, edge.kind].join("\t"),
  );
  const wires = [...bundles.values()].map((bundle): Wire => {
    const { from, to } = bundle[0] as RoutedEdge;
    return { from, to, edges: bundle.map((link) => link.edge) };
  });
  return { wires, borders };
}

/** The words on a line that carries these edges. */
export function wireLabel(edges: readonly Edge[]): string {
  const labels = [...new Map(edges.map((edge) => [edge.tensor, edge.label])).values()];
  const [first = ""] = labels;
  if (labels.length === 1) return first;
  const bundles = edges.filter((edge) => (edge.count ?? 1) > 1);
  if (bundles.length === 0 && distinct(labels).length === 1) return `${labels.length} × ${first}`;
  if (labels.length === 2) return labels.join(", ");
  return `${bundles.reduce((sum, edge) => sum + (edge.count ?? 1) - 1, labels.length)} tensors`;
}
