// Memory along the step, as stacked areas. Hiding the large ones enlarges the rest.

import { useMemo, useRef, useState } from "preact/hooks";
import { clamp, largest } from "../collections";
import { bytes, sentence, whole } from "../format";
import { useSize } from "../hooks";
import { withKey } from "../state";
import type { Table } from "../wire";

const SERIES = [
  ["parameters", "blue"],
  ["optimizer_state", "green"],
  ["gradients", "violet"],
  ["saved", "amber"],
] as const;
const [LEFT, RIGHT, TOP, BOTTOM] = [66, 14, 26, 26];

const paint = (colour: string) => ({ "--tx-paint": `color-mix(in srgb, var(--tx-${colour}) 55%, var(--tx-ground))` });

type Scale = (value: number) => number;

interface Moment {
  readonly op: number;
  readonly phase: string;
  readonly amounts: readonly number[];
  readonly total: number;
}

function momentsOf({ columns, rows }: Table, hidden: readonly string[]): Moment[] {
  return rows.map((row) => {
    const cell = (name: string) => row[columns.indexOf(name)];
    const amounts = SERIES.map(([name]) => (hidden.includes(name) ? 0 : Number(cell(name) ?? 0)));
    return { op: Number(cell("op")), phase: String(cell("phase")), amounts, total: amounts.reduce((a, b) => a + b) };
  });
}

/** Round amounts of bytes from zero to just above `peak`. */
export function ticksUpTo(peak: number): number[] {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(peak / 5)));
  return Array.from({ length: Math.floor(peak / step) + 2 }, (_, index) => index * step);
}

function Plot({ moments, x, y, ticks }: { moments: Moment[]; x: Scale; y: Scale; ticks: number[] }) {
  const end = (moments.at(-1)?.op ?? 0) + 1;
  const area = (layer: number) => {
    const tops = moments.map(({ amounts }) => y(amounts.slice(0, layer + 1).reduce((a, b) => a + b)));
    return `M${LEFT} ${y(0)}${tops.map((top, index) => `V${top}H${x(moments[index + 1]?.op ?? end)}`).join("")}V${y(0)}z`;
  };
  const starts = moments.filter((moment, index) => moment.phase !== moments[index - 1]?.phase);
  return (
    <>
      {SERIES.map(([name, colour], layer) => (
        <path key={name} class="tx-area" style={paint(colour)} d={area(layer)} />
      )).reverse()}
      {ticks.map((tick) => (
        <g key={tick}>
          <path class="tx-grid" d={`M${LEFT} ${y(tick)}H${x(end)}`} />
          <text x={LEFT - 8} y={y(tick)} text-anchor="end">
            {bytes(tick)}
          </text>
        </g>
      ))}
      {starts.map(({ op, phase }, index) => (
        <g key={op}>
          <path class="tx-grid" d={`M${x(op)} ${TOP - 18}V${y(0)}`} />
          <text x={x(op) + 5} y={TOP - 11}>
            {x(starts[index + 1]?.op ?? end) - x(op) > 62 && phase}
          </text>
        </g>
      ))}
      <text x={x(end)} y={y(0) + 14} text-anchor="end">
        {whole(end)} operators, in running order
      </text>
    </>
  );
}

interface KeyProps {
  readonly summary: string;
  /** What to say of each series. */
  readonly amounts: readonly string[];
  readonly hidden: readonly string[];
  readonly onToggle: (name: string) => void;
}

function Key({ summary, amounts, hidden, onToggle }: KeyProps) {
  return (
    <p class="tx-legend">
      <b>{summary}</b>
      {SERIES.map(([name, colour], layer) => (
        <button
          key={name}
          type="button"
          title="Show or hide"
          aria-pressed={!hidden.includes(name)}
          onClick={() => onToggle(name)}
        >
          <i class="tx-swatch" style={paint(colour)} />
          {name === "saved" ? "Saved for backward" : sentence(name)} {!hidden.includes(name) && amounts[layer]}
        </button>
      )).reverse()}
    </p>
  );
}

function chartOf(table: Table, hidden: readonly string[], width: number, height: number) {
  const moments = momentsOf(table, hidden);
  const totals = moments.map(({ total }) => total);
  const [most, ops] = [largest(totals, 0), (moments.at(-1)?.op ?? 0) + 1];
  const ticks = ticksUpTo(most);
  const x: Scale = (op) => LEFT + Math.round((op / ops) * (width - LEFT - RIGHT) * 10) / 10;
  const y: Scale = (amount) => Math.round(height - BOTTOM - (amount / (ticks.at(-1) ?? 1)) * (height - TOP - BOTTOM));
  const plot = width > 0 && <Plot moments={moments} x={x} y={y} ticks={ticks} />;
  const highest = SERIES.map((_, layer) =>
    largest(
      moments.map(({ amounts }) => amounts[layer] ?? 0),
      0,
    ),
  );
  return { moments, highest, peak: totals.indexOf(most), x, y, plot };
}

export function Memory({ table, onPick }: { table: Table; onPick: (key: string) => void }) {
  const surface = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(surface);
  const [hidden, setHidden] = useState<readonly string[]>([]);
  const { moments, highest, peak, x, y, plot } = useMemo(
    () => chartOf(table, hidden, width, height),
    [table, hidden, width, height],
  );
  const [pointed, setAt] = useState<number | null>(null);
  const at = pointed ?? peak;
  const moment = moments[at];
  const pick = () => table.keys[at] && onPick(table.keys[at]);
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowLeft: -1, ArrowRight: 1, PageUp: -25, PageDown: 25, Enter: 0 }[event.key];
    if (by === undefined) return;
    event.preventDefault();
    if (by === 0) pick();
    setAt(clamp(at + by, 0, moments.length - 1));
  };
  const onMove = ({ clientX }: PointerEvent) => {
    const across = Math.max(LEFT, clientX - (surface.current as Element).getBoundingClientRect().left);
    setAt(moments.findLastIndex(({ op }, index) => index === 0 || x(op) <= across));
  };
  const summary = moment
    ? `${at === peak ? "Peak" : "Total"} ${bytes(moment.total)} at operator ${whole(moment.op)}`
    : "No memory was recorded.";
  const amounts = pointed === null ? highest.map((most) => `up to ${bytes(most)}`) : (moment?.amounts.map(bytes) ?? []);
  return (
    <div class="tx-memory">
      <Key
        amounts={amounts}
        summary={summary}
        hidden={hidden}
        onToggle={(name) => setHidden(withKey(hidden, name, !hidden.includes(name)))}
      />
      <div
        ref={surface}
        class="tx-surface"
        role="slider"
        tabIndex={0}
        aria-label="Memory along the step"
        aria-valuenow={moment?.op ?? 0}
        aria-valuetext={summary}
        onKeyDown={onKeyDown}
        onPointerMove={onMove}
        onPointerLeave={() => setAt(null)}
        onClick={pick}
      >
        <svg class="tx-chart" role="presentation">
          {plot}
          {moment && plot && <path class="tx-cursor" d={`M${x(moment.op)} ${TOP}V${y(0)}`} />}
          {moment && plot && <circle class="tx-dot" cx={x(moment.op)} cy={y(moment.total)} r={3.5} />}
        </svg>
      </div>
    </div>
  );
}
