// Writes a picture's panels as DOT, with the statements of explorer/render/dot.py. The user's text is only in labels.

import { distinct } from "../collections";
import { clipped } from "../format";
import { notesOf } from "../layout/text";
import { problemOf } from "../state";
import { type Node, type Overview, PICTURE } from "../wire";
import { type Arrow, type Panel, rowsPerColumn } from "./scene";

const { ATTRIBUTES, COLOURS, FILLS, ROWS } = PICTURE;
// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what is being removed
const UNPRINTABLE = /[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]/gu;
const ESCAPES: Readonly<Record<string, string>> = { "&": "&amp;", "<": "&lt;", ">": "&gt;", "\\": "\\\\" };

interface Swatch {
  readonly fill: string;
  readonly note: string;
}

/** One trace of a picture. A comparison has two. */
export interface Side {
  readonly panels: readonly Panel[];
  readonly paint?: (node: Node) => Swatch | undefined;
  readonly title?: string;
}

export interface Figure {
  readonly sides: readonly Side[];
  readonly heading: NonNullable<Overview["heading"]>;
  readonly labels: readonly string[];
  readonly legend?: { readonly title: string; readonly legend: readonly Swatch[] } | null;
}

function text(words: string): string {
  const line = clipped(words.trim(), 160).replace(UNPRINTABLE, "\ufffd");
  return line.replace(/[&<>\\]/g, (letter) => ESCAPES[letter] as string) || "&nbsp;";
}

const font = (words: string, colour: string, bold = false) =>
  `<FONT COLOR="${colour}">${bold ? `<B>${text(words)}</B>` : text(words)}</FONT>`;
const title = (name: string, caption: string, quiet = false) =>
  font(name, quiet ? COLOURS.info : COLOURS.ink, !quiet) + (caption && `&nbsp;&nbsp;${font(caption, COLOURS.info)}`);
const look = (fill: string, border: string, heavy: boolean, dashed = false) =>
  `style="rounded,filled${dashed ? ",dashed" : ""}" fillcolor="${fill}" color="${border}" penwidth=${heavy ? 1.6 : 0.8}`;

/** Draws one panel. A letter links a repeat to its own panel, and a number links the halves of a cut arrow. */
class Painter {
  private readonly names = new Map<string, string>();
  private readonly columnOf = new Map<string, number>();
  private bodies: string[][] = [];

  constructor(
    private readonly panel: Panel,
    private readonly prefix: string,
    private readonly letters: ReadonlyMap<string, string>,
    private readonly side: Side,
    private readonly labels: readonly string[],
  ) {}

  paint(mostRows: number): string[] {
    const { panel, prefix } = this;
    const spine = panel.spine();
    this.bodies = panel.columns(mostRows).map((nodes, column) =>
      nodes.map((node) => {
        this.columnOf.set(node.key, column);
        const frames = panel.frames.get(node.key) ?? [];
        const opening = frames.map(
          (frame) => `subgraph ${this.cluster(frame.key, column)} { ${this.frameStyle(frame)} `,
        );
        const group = spine.has(node.key) ? ` group=g${prefix}_${column}` : "";
        return `${opening.join("")}${this.name(`box ${node.key}`)} [${this.boxStyle(node)}${group}]${"}".repeat(frames.length)}`;
      }),
    );
    this.join();
    return [
      `subgraph cluster${prefix} { ${panel.title ? this.frameStyle(panel.title, true) : 'label="" peripheries=0 margin=0'}`,
      ...this.bodies.flatMap((body, at) => [
        `subgraph cluster${prefix}_${at} { label="" peripheries=0 margin=2 style=solid`,
        ...body,
        "}",
      ]),
      "}",
    ];
  }

  private name(thing: string): string {
    if (!this.names.has(thing)) this.names.set(thing, `n${this.prefix}_${this.names.size}`);
    return this.names.get(thing) as string;
  }

  private cluster(key: string, column: number): string {
    return `cluster${this.name(`frame ${column} ${key}`)}`;
  }

  private frameStyle({ key, label, caption = "", failed }: Node, isPanel = false): string {
    const words = title((this.letters.get(key) ?? "") + label, isPanel || /^\d+$/.test(label) ? caption : "");
    const border = COLOURS[failed ? "error" : isPanel ? "accent" : "frame"];
    return `label=<${words}> labeljust=l peripheries=1 margin=6 ${look(COLOURS[isPanel ? "panel" : "ground"], border, isPanel)}`;
  }

  private boxStyle(node: Node): string {
    const { key, kind, phase = "forward" } = node;
    const usual = phase === "forward" && kind in FILLS ? (kind as keyof typeof FILLS) : phase;
    // A box's usual colour could be taken for one of the legend's.
    const [fill, plain] = FILLS[this.side.paint ? "forward" : usual];
    const [problem, letter] = [problemOf(node), this.letters.get(key) ?? ""];
    const paint = this.side.paint?.(node) ?? { fill, note: "" };
    const tags = this.panel.tags.flatMap(({ target, tag }) => (target === key ? tag : [])).join(", ");
    const parts = [node.caption, tags && `← ${tags}`, problem && `(${node.failed ? "failed" : problem})`];
    const [caption, terminal] = [parts.filter(Boolean).join(" "), kind === "input" || kind === "output"];
    const [settings, ...amounts] = notesOf(node, this.labels);
    const below = [terminal ? caption : settings, distinct([...amounts, paint.note].filter(Boolean)).join(" · ")];
    const lines = below.flatMap((line) => (line ? font(line, COLOURS.info) : []));
    const label = [title(letter + node.label, terminal ? "" : caption, kind === "plumbing"), ...lines].join("<BR/>");
    const border = problem ? COLOURS[problem] : letter ? COLOURS.accent : plain;
    return `label=<${label}> ${look(paint.fill, border, Boolean(problem || letter), kind === "gap" || kind === "plumbing")}`;
  }

  /** A shape is written where it first appears and wherever it changes, and always where something failed. */
  private join(): void {
    const { arrows, nodes } = this.panel;
    const [written, numbers] = [new Set<number>(), new Map<string, number>()];
    const closed = new Map<string | null, Node>(nodes.map((node) => [node.key, node]));
    for (const arrow of arrows) {
      const { source, target, edge } = arrow;
      let [tail, start, ltail] = this.end(arrow, true);
      const [head, end, lhead] = this.end(arrow, false);
      let style = (edge.kind ?? "data") === "data" ? "" : " style=dashed";
      if (start !== end) {
        if (!numbers.has(tail)) {
          numbers.set(tail, numbers.size + 1);
          this.bodies[start]?.push(`${tail} -> ${this.connector(numbers.size, start)} [${style}${ltail}]`);
        }
        [tail, ltail] = [this.connector(numbers.get(tail) as number, end), ""];
      }
      const arrived = arrows.some((other) => other.target === source && other.edge.label === edge.label);
      const isNews = !arrived && closed.get(source)?.kind !== "input" && !written.has(edge.tensor);
      if (source !== null && target !== null && edge.label && (isNews || closed.get(target)?.failed)) {
        written.add(edge.tensor);
        style += ` label=<&nbsp;${text(edge.label)}> weight=100`;
      }
      this.bodies[end]?.push(`${tail} -> ${head} [${style}${ltail}${lhead}]`);
    }
  }

  private connector(number: number, column: number): string {
    const name = this.name(`connector ${number} ${column}`);
    const circle = `shape=circle margin=0 width=0.22 height=0.22 fixedsize=true color="${COLOURS.line}" penwidth=0.8`;
    this.bodies[column]?.push(`${name} [label=<${font(String(number), COLOURS.info)}> ${circle}]`);
    return name;
  }

  /** The node at one end of an arrow, its column, and the attribute that stops the arrow at an open box. */
  private end({ source, target, edge }: Arrow, leaving: boolean): [string, number, string] {
    const [key, other] = leaving ? [source, target] : [target, source];
    const inner = key === null ? this.panel.inner(other ?? "", !leaving) : this.panel.inner(key, leaving);
    const column = this.columnOf.get(inner) as number;
    if (key !== null) {
      const stop = inner === key ? "" : ` ${leaving ? "ltail" : "lhead"}=${this.cluster(key, column)}`;
      return [this.name(`box ${inner}`), column, stop];
    }
    const name = this.name(`tensor ${edge.tensor} ${column}`);
    this.bodies[column]?.push(`${name} [label=<${font(edge.label, COLOURS.info)}> shape=plain]`);
    return [name, column, ""];
  }
}

export function statements({ sides, heading, labels, legend }: Figure): string[] {
  const rows = heading.map(([line, severity]) => `<TR><TD>${font(line, COLOURS[severity])}</TD></TR>`);
  if (legend) {
    const cells = legend.legend.map(({ fill, note }) => `<TD BGCOLOR="${fill}">${font(note, COLOURS.ink)}</TD>`);
    const name = `<TD>${font(legend.title, COLOURS.ink, true)}</TD>`;
    rows.push(`<TR><TD><TABLE BORDER="0" CELLPADDING="3"><TR>${name}${cells.join("")}</TR></TABLE></TD></TR>`);
  }
  const mostRows = rowsPerColumn(
    sides.flatMap(({ panels }) => panels),
    ROWS[labels.length > 0 || legend ? 1 : 0],
  );
  const drawn = sides.flatMap((side, number) => {
    const titles = side.panels.flatMap((panel) => panel.title?.key ?? []);
    const letters = new Map(titles.map((key, at) => [key, `(${String.fromCharCode(97 + (at % 26))}) `]));
    const name = side.title && font(side.title, COLOURS.ink, true);
    return [
      name ? `subgraph cluster${number} { label=<${name}> color="${COLOURS.frame}"` : "{",
      ...side.panels.flatMap((panel, at) =>
        new Painter(panel, `${number}_${at}`, letters, side, labels).paint(mostRows),
      ),
      "}",
    ];
  });
  return [`label=<<TABLE BORDER="0" CELLPADDING="0">${rows.join("")}</TABLE>>`, ...drawn];
}

export function digraph(figure: Figure): string {
  const defaults = Object.entries(ATTRIBUTES).map(
    ([part, values]) =>
      `${part} [${Object.entries(values)
        .map(([name, value]) => `${name}="${value}"`)
        .join(" ")}]`,
  );
  return ["digraph trace {", ...defaults, ...statements(figure), "}"].join("\n");
}
