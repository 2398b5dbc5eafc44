// Divides the open boxes among the columns of a picture that fits a slide, as explorer/render/scene.py does.

import { groupBy, largest, least } from "../collections";
import { plural } from "../format";
import type { Edge, Level, Node } from "../wire";

const COLUMNS = 5;
type LevelOf = (key: string) => Level;

/** An edge between the innermost boxes that it reaches. An end that is null lies on the border of its panel. */
export interface Arrow {
  readonly source: string | null;
  readonly target: string | null;
  readonly edge: Edge;
}

/** The top level, or the member that stands for a repeat, with all that is open inside it. */
export class Panel {
  /** The closed boxes in running order, and the open boxes around each. */
  readonly nodes: Node[] = [];
  readonly frames = new Map<string, readonly Node[]>();
  readonly tags: readonly Edge[];
  readonly arrows: readonly Arrow[];
  readonly height: number;
  private readonly levels = new Map<string | null, Level>();
  private readonly links: ReadonlyArray<readonly [source: string, target: string]>;
  private readonly rows = new Map<string, number>();

  constructor(
    readonly title: Node | null,
    key: string,
    levelOf: LevelOf,
    opened: ReadonlySet<string>,
  ) {
    const add = (level: Level, frames: readonly Node[]) => {
      this.levels.set(frames.length > 0 ? level.key : null, level);
      for (const node of level.nodes) {
        if (opened.has(node.key) && node.children && node.kind !== "repeat") add(levelOf(node.key), [...frames, node]);
        else this.frames.set(node.key, frames) && this.nodes.push(node);
      }
    };
    add(levelOf(key), []);
    this.tags = [...this.levels.values()].flatMap(({ edges = [] }) => edges.filter(({ tag }) => tag));
    this.arrows = this.merged();
    const order = [...this.frames.keys()];
    this.links = this.arrows
      .flatMap(({ source, target }) =>
        source && target ? [[this.inner(source, true), this.inner(target, false)] as const] : [],
      )
      .filter(([source, target]) => order.indexOf(source) < order.indexOf(target));
    this.assignRows(order);
    this.height = largest([...this.rows.values()], 0) + 1;
  }

  /** A closed box itself, or the first or last one inside an open box. */
  inner(key: string, last: boolean): string {
    const node = this.levels.get(key)?.nodes.at(last ? -1 : 0);
    return node ? this.inner(node.key, last) : key;
  }

  /** The boxes on the longest path, which are kept in one line. */
  spine(): Set<string> {
    const path = [...this.rows.keys()].filter((key) => this.row(key) === this.height - 1).slice(0, 1);
    for (const key of path) {
      const above = this.links.find(([source, target]) => target === key && this.row(source) === this.row(key) - 1);
      if (above) path.push(above[0]);
    }
    return new Set(path);
  }

  /** The boxes of each column. The cuts are about evenly spaced, where the fewest tensors cross. */
  columns(mostRows: number): Node[][] {
    const count = this.height <= mostRows ? 1 : Math.ceil(this.height / (mostRows - 2));
    const crossing = (cut: number) =>
      new Set(
        this.links.flatMap(([source, target]) => (this.row(source) < cut && cut <= this.row(target) ? source : [])),
      ).size;
    const cuts = Array.from({ length: count - 1 }, (_, part) => Math.floor(((part + 1) * this.height) / count)).map(
      (cut) => [cut, cut + 1, cut - 1].reduce((best, other) => (crossing(other) < crossing(best) ? other : best)),
    );
    return [0, ...cuts].map((top, at) =>
      this.nodes.filter(({ key }) => top <= this.row(key) && this.row(key) < (cuts[at] ?? this.height)),
    );
  }

  private row(key: string): number {
    return this.rows.get(key) ?? 0;
  }

  /** Each box lies below its sources. A box without sources lies just above its first reader. */
  private assignRows(order: readonly string[]): void {
    for (const key of order) {
      this.rows.set(
        key,
        largest(
          this.links.flatMap(([source, target]) => (target === key ? this.row(source) + 1 : [])),
          0,
        ),
      );
    }
    let before = 0;
    for (const key of order) {
      const readers = this.links.flatMap(([source, target]) => (source === key ? this.row(target) - 1 : []));
      before = this.row(key) || (readers.length > 0 ? least(readers) : before);
      this.rows.set(key, before);
    }
  }

  /** One arrow for each two boxes that lines join, and one for each tensor at the border. */
  private merged(): Arrow[] {
    const all = [...this.levels].flatMap(([key, { edges = [] }]) =>
      edges
        .filter((edge) => !edge.tag && edge.kind !== "saved" && (key === null || (edge.source && edge.target)))
        .flatMap((edge) => {
          const [source = null] = this.follow(edge.source, edge, "source");
          return this.follow(edge.target, edge, "target").map((target): Arrow => ({ source, target, edge }));
        }),
    );
    const ends = ({ source, target, edge }: Arrow) =>
      JSON.stringify([source, target, !(source && target) && edge.tensor]);
    return [...groupBy(all, ends).values()].map((parallel) => {
      const first = parallel[0] as Arrow;
      const label = plural(
        parallel.reduce((sum, { edge }) => sum + (edge.count ?? 1), 0),
        "tensor",
      );
      return parallel.length > 1 ? { ...first, edge: { ...first.edge, label } } : first;
    });
  }

  /** The boxes at one end of an edge, as far as it goes on inside the open box `key`. */
  private follow(key: string | null, edge: Edge, end: "source" | "target"): Array<string | null> {
    const lines = (key !== null && (edge.count ?? 1) === 1 && this.levels.get(key)?.edges) || [];
    const border = end === "source" ? "target" : "source";
    const inner = lines.filter((line) => !line.tag && line.tensor === edge.tensor && line[border] === null);
    return inner.length > 0 ? inner.flatMap((line) => this.follow(line[end], edge, end)) : [key];
  }
}

/** The top level's panel, and one for the first open member of each open repeat. */
export function panels(levelOf: LevelOf, opened: ReadonlySet<string>): Panel[] {
  const member = (node: Node): Node | undefined => {
    const shown = levelOf(node.key).nodes.find(({ key, children }) => opened.has(key) && children);
    return shown?.kind === "repeat" ? member(shown) : shown;
  };
  const found = [new Panel(null, "", levelOf, opened)];
  for (const panel of found) {
    for (const node of panel.nodes) {
      const shown = node.kind === "repeat" && opened.has(node.key) && member(node);
      if (!shown) continue;
      const isFirst = shown.key === levelOf(node.key).nodes[0]?.key;
      const title = isFirst ? node : { ...node, caption: `${node.caption ?? ""} (${shown.label})`.trim() };
      found.push(new Panel(title, shown.key, levelOf, opened));
    }
  }
  return found;
}

/** The `usual` number, or more where that would make the picture far wider than a slide. */
export function rowsPerColumn(drawn: readonly Panel[], usual: number): number {
  const total = drawn.reduce((sum, { height }) => sum + height, 0);
  return Math.max(usual, Math.ceil(Math.sqrt((total * usual) / COLUMNS)));
}
