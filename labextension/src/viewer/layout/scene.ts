// Lays out what is open, box by box from the inside out. A pure function of the levels and the view's state.

import { groupBy, largest, least } from "../collections";
import { clipped } from "../format";
import { shownMember, type ViewState } from "../state";
import type { Edge, Level, Node } from "../wire";
import { portOffset, type RunDot, spread } from "./dot";
import { type Label, labelsOf } from "./labels";
import { type Band, bandsOf, draw, type Line, type Track, topOf, tracksOf } from "./lines";
import { arrange, type Item, item } from "./rows";
import { BOX_HEIGHT, type MeasureText, STEPPER_WIDTH, TAG_HEIGHT, type Title, titleOf } from "./text";
import { type Border, borderItem, emptyBorder, folded, type Side, type Wire, wiring } from "./wiring";

export interface Rect {
  readonly x: number;
  readonly y: number;
  readonly width: number;
  readonly height: number;
}

export interface Box extends Rect {
  readonly node: Node;
  readonly title: Title;
  readonly inside?: Frame;
}

/** The inside of an open box. Its content is measured from a point `shift` to the right of the box's corner. */
export interface Frame {
  readonly key: string;
  readonly width: number;
  readonly height: number;
  readonly shift: number;
  readonly boxes: readonly Box[];
  readonly tags: ReadonlyArray<Rect & { readonly text: string }>;
  readonly lines: readonly Line[];
  readonly labels: readonly Label[];
  readonly ports: Record<Side, ReadonlyMap<string, number>>;
  /** For a folded repeat, the position of the member that it shows. */
  readonly member?: number;
}

export interface Scene {
  readonly root: Frame;
  /** Every drawn box in running order, measured from the root's corner. */
  readonly boxes: ReadonlyMap<string, Box>;
  readonly frames: readonly Frame[];
}

interface Tools {
  readonly levels: ReadonlyMap<string, Level>;
  readonly measure: MeasureText;
  readonly run: RunDot;
}

const PADDING = 14;

function tagText(edges: readonly Edge[]): string {
  const others = new Set(edges.map(({ tensor }) => tensor)).size - 1;
  return clipped(edges[0]?.tag ?? "", 28) + (others > 0 ? ` and ${others} more` : "");
}

/** The ports on the border, and the tags with their texts. */
function extraItems(wires: readonly Wire[], measure: MeasureText): Map<Item, string> {
  const ends = wires.flatMap(({ from, to, edges }) => [from, to].map((end) => ({ ...end, edges })));
  const items = new Map<Item, string>();
  for (const [id, meeting] of groupBy(ends, (end) => end.item)) {
    if (meeting[0]?.kind === "border") items.set(item(id, "border", 1, 0), "");
    if (meeting[0]?.kind !== "tag") continue;
    const text = tagText(meeting.flatMap(({ edges }) => edges));
    items.set(item(id, "tag", 2 * Math.ceil(measure(text, "small") / 2) + 16, TAG_HEIGHT), text);
  }
  return items;
}

function joinsOf(track: Track): Line["joins"] {
  const name = (side: Side, stop?: Item) => {
    const end = side === "in" ? track.wire.to : track.wire.from;
    return portOffset(track, stop as Item, side) === undefined ? end.item : borderItem(end.item, side, end.port);
  };
  return [name("out", track.stops[0]), name("in", track.stops.at(-1))];
}

function portsOf(tracks: readonly Track[], shift: number): Frame["ports"] {
  const ports = { in: new Map<string, number>(), out: new Map<string, number>() };
  for (const { wire, xs } of tracks) {
    if (wire.from.kind === "border") ports.in.set(wire.from.port, shift + (xs[0] as number));
    if (wire.to.kind === "border") ports.out.set(wire.to.port, shift + (xs.at(-1) as number));
  }
  return ports;
}

type Child = Pick<Box, "node" | "title" | "inside">;

async function place(key: string, children: Child[], wires: Wire[], heading: number, tools: Tools): Promise<Frame> {
  const own = children.map(({ node, title, inside }) =>
    item(node.key, "box", inside?.width ?? title.width, inside?.height ?? BOX_HEIGHT, inside?.ports),
  );
  const extra = extraItems(wires, tools.measure);
  const { rows, routes } = arrange([...extra.keys(), ...own], wires);
  await spread(rows, routes, tools.run);

  const tracks = tracksOf(routes);
  const bordered = (row?: Item[]) => row?.[0]?.kind === "border";
  const bands = bandsOf(rows, tracks, key === "" ? PADDING : BOX_HEIGHT + (bordered(rows[0]) ? -6 : 6));
  const labels = labelsOf(tracks, bands, tools.measure);
  const spans = [...rows.flat().map(({ x, width }) => ({ x: x - width / 2, width })), ...labels];
  const left = spans.length > 0 ? least(spans.map(({ x }) => x)) : 0;
  const content = largest(
    spans.map(({ x, width }) => x + width - left),
    0,
  );
  const width = 2 * Math.ceil(Math.max(heading, content + 2 * PADDING) / 2);
  const height = (bands.at(-1)?.bottom ?? BOX_HEIGHT) + (bordered(rows.at(-1)) ? 2 : PADDING);
  const shift = Math.round((width - content) / 2 - left);
  const rect = (one: Item): Rect => {
    const y = topOf(one, bands[one.row] as Band);
    return { x: one.x - one.width / 2, y, width: one.width, height: one.height };
  };
  const tags = [...extra].filter(([{ kind }]) => kind === "tag").map(([one, text]) => ({ ...rect(one), text }));
  const boxes = children.map((child, index) => ({ ...child, ...rect(own[index] as Item) }));
  const lines = tracks.map((track) => ({ ...draw(track, bands, height), joins: joinsOf(track) }));
  return { key, width, height, shift, boxes, tags, lines, labels, ports: portsOf(tracks, shift) };
}

export async function layOut(state: ViewState, tools: Tools): Promise<Scene> {
  const open = new Set(state.open);

  async function frameOf(whole: Level, outer: Border, repeat: boolean, heading: number): Promise<Frame> {
    const member = repeat && !state.unfolded.includes(whole.key) ? shownMember(state, whole) : undefined;
    const [level, border] = member === undefined ? [whole, outer] : folded(whole, member, outer);
    const opened = new Map<string, Level>();
    for (const { key } of level.nodes) {
      const inner = open.has(key) && tools.levels.get(key);
      if (inner) opened.set(key, inner);
    }
    const { wires, borders } = wiring(level, border, opened);
    const children = level.nodes.map(async (node): Promise<Child> => {
      const [title, inner, repeats] = [
        titleOf(node, tools.measure, state.labels),
        opened.get(node.key),
        node.kind === "repeat",
      ];
      const room = title.width + (repeats ? STEPPER_WIDTH : 0);
      return { node, title, inside: inner && (await frameOf(inner, borders.get(node.key) as Border, repeats, room)) };
    });
    return { ...(await place(level.key, await Promise.all(children), wires, heading, tools)), member };
  }

  return indexed(await frameOf(tools.levels.get("") ?? { key: "", nodes: [] }, emptyBorder(), false, 0));
}

function indexed(root: Frame): Scene {
  const boxes = new Map<string, Box>();
  const frames: Frame[] = [];
  const visit = (frame: Frame, left: number, top: number) => {
    frames.push(frame);
    for (const box of frame.boxes) {
      const [x, y] = [left + frame.shift + box.x, top + box.y];
      boxes.set(box.node.key, { ...box, x, y });
      if (box.inside) visit(box.inside, x, y);
    }
  };
  visit(root, 0, 0);
  return { root, boxes, frames };
}
