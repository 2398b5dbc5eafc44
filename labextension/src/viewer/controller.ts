// One view of one trace: its state, the picture that follows from it, and all that a user can do to it.

import { messageOf } from "./format";
import { Engine } from "./layout/engine";
import { layOut, type Scene } from "./layout/scene";
import { measure } from "./layout/text";
import { type Direction, reachable } from "./neighbours";
import { Observable } from "./observable";
import type { Options } from "./options";
import { type Kernel, Source, type Statuses } from "./source";
import { firstState, revealed, shownMember, type ViewState, withKey, withMember, withoutOverlay } from "./state";
import type { Hit, Overlay, Overview } from "./wire";

/** What the camera should do once the picture is ready. `hold` keeps a point of a box where it is on screen. */
export type Move =
  | { readonly kind: "start" | "show"; readonly key: string | null }
  | { readonly kind: "hold"; readonly key: string; readonly dx: number; readonly fromRight?: boolean };

/** The boxes upstream or downstream of one box, which the picture highlights. */
interface Trail {
  readonly key: string;
  readonly direction: Direction;
  /** The boxes as the kernel found them. Until its answer comes, the drawn lines are followed instead. */
  readonly exact?: ReadonlySet<string>;
}

export class Controller extends Observable {
  readonly overview: Overview;
  readonly source: Source;
  readonly engine = new Engine();
  state: ViewState;
  scene: Scene | null = null;
  move: Move | null = null;
  /** While a layout runs, how many boxes it has asked for and how many are done. */
  progress: { asked: number; done: number } | null = null;
  /** The boxes whose inside the kernel has been asked for. */
  readonly loading = new Set<string>();
  message: string | null = null;
  stale: Statuses;
  /** Whether the statuses are newer than the snapshot. */
  statusesUpdated = false;
  overlay: Overlay | null = null;
  hits: readonly Hit[] = [];
  trail: Trail | null = null;
  /** Counts the times that the graph was asked to come to the front. */
  visits = 0;
  /** The state that `scene` shows. It lags behind `state` while a layout runs. */
  private drawn: ViewState;
  /** The move to make when the running layout ends. */
  private pendingMove: Move | null;
  /** Lets a `goTo` that has waited for the kernel notice that something else was selected meanwhile. */
  private selectionCount = 0;

  constructor(readonly options: Options) {
    super();
    const { overview } = options.snapshot;
    this.overview = overview;
    this.stale = Object.fromEntries(options.snapshot.stale ?? []);
    this.source = new Source(options.snapshot);
    this.source.connect(options.kernel ?? null);
    this.state = firstState(overview, options.state);
    const { selection } = this.state;
    if (selection !== null && !this.source.nodes.has(selection) && options.snapshot.complete !== false) {
      this.state = { ...this.state, selection: null };
    }
    // What Python asks for, and a failure, outrank the boxes that an earlier view had open.
    const target = overview.selection ?? (overview.root.failed ? overview.focus : null);
    if (target) this.state = revealed(this.state, this.source.around(target), target);
    this.drawn = { ...this.state, open: [] };
    this.pendingMove = { kind: "start", key: target ?? this.state.selection ?? overview.focus ?? null };
    this.draw();
  }

  dispose(): void {
    this.progress = null;
    this.source.connect(null);
    this.engine.stop();
  }

  set(changes: Partial<Pick<Controller, "message" | "stale" | "hits" | "trail">>): void {
    Object.assign(this, changes);
    this.notify();
  }

  setKernel(kernel: Kernel | null): void {
    this.source.connect(kernel);
    this.set({ message: null });
    if (kernel) this.fetchOpenLevels();
  }

  setStatuses(stale: Statuses): void {
    this.source.setStatuses(stale);
    this.statusesUpdated = true;
    this.set({ stale });
  }

  setOverlay(overlay: Overlay | null): void {
    this.overlay = overlay;
    if (overlay) this.colour("overlay");
    else this.colour(withoutOverlay(this.state.colouring));
  }

  /** Shows why something could not be done. */
  readonly report = (error: unknown): void => this.set({ message: messageOf(error) });

  colour(colouring: string): void {
    this.change({ ...this.state, colouring });
  }

  /** Selects a box and leaves the picture where it is. */
  select(selection: string | null): void {
    this.selectionCount++;
    if (selection !== this.state.selection) this.change({ ...this.state, selection });
  }

  /** Selects a box, opens those around it and brings it into view. */
  async goTo(key: string | null): Promise<void> {
    if (!key) return this.select(null);
    const turn = ++this.selectionCount;
    const known = this.source.nodes.has(key);
    if (!known) this.set({ message: this.source.connected ? this.source.waiting : null });
    try {
      const around = known ? this.source.around(key) : await this.source.locate(key);
      if (turn !== this.selectionCount) return;
      this.message = null;
      this.visits++;
      this.change({ ...revealed(this.state, around, key), selection: key }, { kind: "show", key });
    } catch (error) {
      this.report(error);
    }
  }

  /** Opens or closes a box. `dx` is how far from its left side the pointer is. */
  toggle(key: string, dx = 0): void {
    const node = this.source.nodes.get(key);
    if (!node?.children) return;
    const opening = !this.state.open.includes(key) || !(this.source.levels.has(key) || this.loading.has(key));
    const state = { ...this.state, open: withKey(this.state.open, key, opening) };
    this.message = null;
    this.change(opening ? this.withMemberOpen(state, key) : state, { kind: "hold", key, dx });
    if (opening) this.fetchLevel(key, true);
  }

  unfold(key: string): void {
    const unfolded = withKey(this.state.unfolded, key, !this.state.unfolded.includes(key));
    this.change({ ...this.state, unfolded }, { kind: "hold", key, dx: 0, fromRight: true });
  }

  /**
   * Shows another member of a folded repeat, with the same boxes open and selected inside it. The repeat's title stays
   * in place or, with `fromRight`, its own buttons do.
   */
  async step(key: string, by: number, fromRight = false): Promise<void> {
    const level = this.source.levels.get(key);
    if (!level) return;
    const index = shownMember(this.state, level);
    const [from, to] = [level.nodes[index], level.nodes.at((index + by) % level.nodes.length)];
    if (!from || !to) return;
    const pairs = await this.correspondingBoxes(from.key, to.key);
    const { open, selection } = this.state;
    const kept = pairs.reduce((keys, [old, match]) => withKey(keys, match, open.includes(old)), open);
    const state = { ...this.state, open: kept, selection: new Map(pairs).get(selection ?? "") ?? selection };
    this.change(withMember(state, key, to.key), { kind: "hold", key, dx: 0, fromRight });
  }

  /** Marks all that is upstream or downstream of a box, or stops doing so. */
  follow(key: string, direction: Direction): void {
    const trail = this.trail?.key === key && this.trail.direction === direction ? null : { key, direction };
    this.set({ trail });
    if (!trail || !this.source.live) return;
    this.source
      .related(key, direction)
      .then((keys) => this.trail === trail && this.set({ trail: { ...trail, exact: new Set(keys) } }), this.report);
  }

  /** The drawn boxes on the trail, with those around them and inside its start. */
  trailBoxes(): Set<string> | null {
    if (!this.trail || !this.scene) return null;
    const { key, direction, exact } = this.trail;
    const found = exact ?? reachable(this.scene, key, direction);
    const boxes = new Set<string>();
    for (const other of this.scene.boxes.keys()) {
      const path = [...this.source.around(other).map((box) => box.key), other];
      if (found.has(other) || path.includes(key)) for (const part of path) boxes.add(part);
    }
    return boxes;
  }

  /** Goes back to the boxes that were open at first. */
  reset(): void {
    const { open = [], focus = null } = this.overview;
    const state = { ...this.state, open: [...open], unfolded: [], members: [], selection: null };
    this.change(state, { kind: "start", key: focus });
  }

  /** Gives up a long layout, and goes back to the boxes that are on screen. */
  cancel(): void {
    const { open, unfolded, members } = this.drawn;
    this.engine.stop();
    this.change({ ...this.state, open, unfolded, members }, this.scene ? undefined : { kind: "start", key: null });
  }

  private withMemberOpen(state: ViewState, key: string): ViewState {
    const level = this.source.nodes.get(key)?.kind === "repeat" ? this.source.levels.get(key) : undefined;
    const member = level?.nodes[shownMember(state, level)];
    return member?.children ? { ...state, open: withKey(state.open, member.key, true) } : state;
  }

  /** Pairs the drawn boxes of one member with those at the same places in another. */
  private async correspondingBoxes(from: string, to: string): Promise<Array<[string, string]>> {
    const inside = this.scene?.boxes.get(from)?.inside && this.source.levels.get(from);
    // A busy kernel must not delay the step. In that case the new member's level is drawn when it arrives.
    const pause = new Promise<null>((resolve) => setTimeout(resolve, 300, null));
    const other = inside && (await Promise.race([this.source.level(to).catch(() => null), pause]));
    const pairs = (inside && other ? inside.nodes : []).map((node, index) => {
      const match = other?.nodes[index];
      return match ? this.correspondingBoxes(node.key, match.key) : [];
    });
    return [[from, to], ...(await Promise.all(pairs)).flat()];
  }

  /** Sets the state, runs a layout if other boxes or labels are now shown, and then moves the camera. */
  change(state: ViewState, move?: Move): void {
    const reshaped = (["open", "unfolded", "members", "labels"] as const).some(
      (part) => state[part] !== this.state[part],
    );
    if (state.selection !== this.state.selection) this.trail = null;
    this.state = state;
    if (reshaped || this.progress) this.pendingMove = move ?? this.pendingMove;
    else if (move) this.move = move;
    if (reshaped) this.draw();
    this.options.onState?.(state);
    this.notify();
  }

  private async draw(): Promise<void> {
    const [state, progress] = [this.state, { asked: 0, done: 0 }];
    const current = () => this.progress === progress;
    const run = async (dot: string) => {
      if (!current()) throw new Error("A newer layout has begun.");
      progress.asked++;
      const plain = await this.engine.run(dot);
      progress.done++;
      return plain;
    };
    this.progress = progress;
    try {
      const scene = await layOut(state, { levels: this.source.levels, measure, run });
      if (!current()) return;
      [this.scene, this.drawn, this.move, this.pendingMove] = [scene, state, this.pendingMove, null];
      this.fetchOpenLevels();
    } catch (error) {
      if (!current()) return;
      this.message = messageOf(error);
    }
    this.progress = null;
    this.notify();
  }

  private fetchOpenLevels(): void {
    if (!this.source.connected) return;
    for (const key of this.state.open) if (this.scene?.boxes.get(key)?.node.children) this.fetchLevel(key, false);
  }

  private async fetchLevel(key: string, clicked: boolean): Promise<void> {
    if (this.source.levels.has(key) || this.loading.has(key)) return;
    this.loading.add(key);
    try {
      await this.source.level(key);
      const state = clicked && this.state.open.includes(key) ? this.withMemberOpen(this.state, key) : this.state;
      this.change({ ...state, open: [...state.open] }, this.pendingMove ?? { kind: "hold", key, dx: 0 });
    } catch (error) {
      this.message = messageOf(error);
      this.state = { ...this.state, open: withKey(this.state.open, key, false) };
    }
    this.loading.delete(key);
    this.notify();
  }
}
