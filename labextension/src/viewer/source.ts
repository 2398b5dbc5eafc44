// Where a viewer's data comes from: its snapshot first, and a kernel for what the snapshot lacks.

import { type Entry, find, indexOf } from "./search";
import { localPage } from "./tables/query";
import type {
  BadValue,
  Details,
  Hit,
  InfluenceChoices,
  InfluenceRequest,
  InfluenceRows,
  Level,
  Node,
  RelatedRequest,
  Replies,
  Request,
  Snapshot,
  Stale,
  Table,
  TableRequest,
  ValueSlice,
} from "./wire";

/** The captures that are no longer what was traced, by value id or, for a Python value, by name. */
export type Statuses = Readonly<Record<string, Stale>>;

/** A connection to the process that holds the trace. A failure rejects with an Error whose message is shown. */
export interface Kernel {
  /** True for a worker that answers from a saved file. It has no tensor values. */
  readonly saved?: boolean;
  request<R extends Request>(message: R): Promise<Replies[R["type"]]>;
}

class NeedsKernel extends Error {
  constructor(what: string) {
    super(`${what} needs the kernel that holds this trace.`);
  }
}

export class Source {
  readonly levels = new Map<string, Level>();
  readonly nodes = new Map<string, Node>();
  readonly details = new Map<string, Details>();
  readonly tables: Map<string, Table>;
  /** What the last search for a NaN gave. */
  badValue?: BadValue;
  private readonly parents = new Map<string, string>();
  /** The last search's hits. `locate` uses their paths, since a saved file may lack the details of these boxes. */
  private hits: readonly Hit[] = [];
  private readonly pending = new Map<string, Promise<unknown>>();
  private index?: { size: number; entries: readonly Entry[] };
  private connection: { kernel: Kernel; abandoned: Set<() => void> } | null = null;

  constructor(readonly snapshot: Snapshot) {
    this.nodes.set("", snapshot.overview.root);
    for (const level of snapshot.levels) this.add(level);
    for (const details of snapshot.details ?? []) this.details.set(details.node.key, details);
    this.tables = new Map(snapshot.tables);
  }

  /** Whether there is anything to ask for what the snapshot lacks. */
  get connected(): boolean {
    return this.connection !== null;
  }

  get live(): boolean {
    return this.connected && !this.connection?.kernel.saved;
  }

  get hasAllLevels(): boolean {
    return ![...this.nodes.values()].some(({ key, children }) => children && !this.levels.has(key));
  }

  /** The message to show while an answer is slow to come. */
  get waiting(): string {
    return this.live ? "Waiting for the kernel…" : "Reading the file…";
  }

  /** Changes the kernel. Requests that the old kernel has not answered are rejected, so nothing waits for ever. */
  connect(kernel: Kernel | null): void {
    if (kernel === (this.connection?.kernel ?? null)) return;
    for (const abandon of this.connection?.abandoned ?? []) abandon();
    this.pending.clear();
    this.connection = kernel && { kernel, abandoned: new Set() };
  }

  /** The boxes around a known box, outermost first, without the root. */
  around(key: string): Node[] {
    const boxes: Node[] = [];
    for (let parent = this.parents.get(key); parent; parent = this.parents.get(parent)) {
      boxes.unshift(this.nodes.get(parent) as Node);
    }
    return boxes;
  }

  async level(key: string): Promise<Level> {
    return this.levels.get(key) ?? this.add(await this.ask("Opening this box", { type: "level", key }));
  }

  async describe(key: string): Promise<Details> {
    const details = this.details.get(key) ?? (await this.ask("More about this box", { type: "details", key }));
    this.details.set(key, details);
    return details;
  }

  /** Like `around`, for a box that may lie in levels that have not been fetched. */
  async locate(key: string): Promise<Node[]> {
    if (!this.nodes.has(key)) {
      const { path = [] } = this.hits.find((hit) => hit.key === key) ?? (await this.describe(key));
      await Promise.all(path.map((link) => this.level(link.key)));
    }
    return this.around(key);
  }

  /** The matches among the boxes that are known here. */
  searchKnown(query: string): Hit[] {
    const size = this.levels.size + this.details.size;
    if (this.index?.size !== size) this.index = { size, entries: indexOf(this.levels, this.details) };
    return find(this.index.entries, query).map(({ node: { key, label, caption = "", iteration } }) => {
      const around = this.around(key);
      const path = around.map((box) => ({ key: box.key, label: box.label }));
      return { key, label, caption, path, iteration: iteration ?? around.findLast((box) => box.iteration)?.iteration };
    });
  }

  async search(query: string): Promise<readonly Hit[]> {
    this.hits = await this.ask("Searching the whole trace", { type: "search", query });
    return this.hits;
  }

  related(key: string, direction: RelatedRequest["direction"]): Promise<readonly string[]> {
    return this.ask("Following single tensors", { type: "related", key, direction });
  }

  /** Rows of a table. Without a kernel, only the rows that the snapshot holds are sorted and filtered. */
  async page(request: TableRequest): Promise<Table> {
    const table = this.tables.get(request.name);
    if (!table) return this.ask("This table", request);
    if (!this.connected || table.rows.length === table.total) return localPage(table, request);
    const held = !request.sort && !request.filter && (request.start ?? 0) + (request.count ?? 0) <= table.rows.length;
    return held ? { ...localPage(table, request), total: table.total } : this.ask("This table", request);
  }

  /** Updates the `status` column in the snapshot's table of captures. In a loaded trace that column stays empty. */
  setStatuses(stale: Statuses): void {
    const table = new Map(this.snapshot.tables).get("captures");
    if (!table) return;
    const [name, tensor, status] = ["name", "tensor", "status"].map((column) => table.columns.indexOf(column)) as [
      number,
      number,
      number,
    ];
    const rows = table.rows.map((row) => {
      const [key, old] = [String(row[tensor] ?? row[name]), row[status]];
      const now = Object.hasOwn(stale, key) ? (stale[key] as Stale).status : "same";
      // `updated` means that the traced code itself changed the capture, which the table's first status already says.
      return old ? row.with(status, now === "updated" ? old : now) : row;
    });
    this.tables.set("captures", { ...table, rows });
  }

  value(id: number, index: readonly number[]): Promise<ValueSlice> {
    return this.askLive("Loading a value", { type: "value", id, index });
  }

  influenceChoices(key: string, target: number): Promise<InfluenceChoices> {
    return this.askLive("An influence map", { type: "influence_choices", key, target });
  }

  influence(request: InfluenceRequest): Promise<InfluenceRows> {
    return this.askLive("An influence map", request);
  }

  async findBadValue(): Promise<BadValue> {
    this.badValue = await this.ask("A replay", { type: "bad_value" });
    return this.badValue;
  }

  private add(level: Level): Level {
    this.levels.set(level.key, level);
    for (const node of level.nodes) {
      this.nodes.set(node.key, node);
      this.parents.set(node.key, level.key);
    }
    return level;
  }

  private askLive<R extends Request>(what: string, message: R): Promise<Replies[R["type"]]> {
    return this.live ? this.ask(what, message) : Promise.reject(new NeedsKernel(what));
  }

  private ask<R extends Request>(what: string, message: R): Promise<Replies[R["type"]]> {
    if (!this.connection) return Promise.reject(new NeedsKernel(what));
    const { kernel, abandoned } = this.connection;
    const id = JSON.stringify(message);
    if (!this.pending.has(id)) {
      const reply = new Promise((resolve, reject) => {
        const abandon = () => reject(new NeedsKernel(what));
        abandoned.add(abandon);
        kernel
          .request(message)
          .then(resolve, reject)
          .finally(() => abandoned.delete(abandon));
      });
      this.pending.set(
        id,
        reply.finally(() => this.pending.delete(id)),
      );
    }
    return this.pending.get(id) as Promise<Replies[R["type"]]>;
  }
}
