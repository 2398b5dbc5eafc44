// A timed trace's source, with a bar for the wall time of each line. A line leads to its box, and a box to its line.

import { groupBy, least } from "../collections";
import type { Controller } from "../controller";
import { amount, plural } from "../format";
import type { SourceLine, WallTime } from "../wire";
import { rove } from "./controls";

type Parts = WallTime["parts"];

const HUES: Readonly<Record<string, string>> = { "waiting for data": "amber", Python: "violet", operators: "blue" };
/** A line with less than this share of the total time shows no number. */
const LEAST_SHARE = 0.001;

const duration = (seconds: number) => amount(seconds, "seconds");
const sum = (amounts: readonly number[]) => amounts.reduce((a, b) => a + b, 0);
const paint = (part: string) => ({ "--tx-paint": `var(--tx-${HUES[part] ?? "teal"})` });

const sharedIndent = (rows: readonly SourceLine[]) => least(rows.map(({ text }) => text.search(/\S|$/)));

/** Cuts a file's lines where the function changes. */
function functionsOf(rows: readonly SourceLine[]) {
  const starts = rows.flatMap((row, at) => (at === 0 || row.function !== rows[at - 1]?.function ? at : []));
  return starts
    .map((start, at) => rows.slice(start, starts[at + 1]))
    .map((own) => ({ own, indent: sharedIndent(own) }));
}

function Bar({ parts, seconds, whole }: { parts: Parts; seconds: readonly number[]; whole: number }) {
  return parts.map(([part], at) => (
    <i key={part} style={{ ...paint(part), width: `${(100 * (seconds[at] ?? 0)) / whole}%` }} />
  ));
}

interface RowProps {
  readonly view: Controller;
  readonly row: SourceLine;
  readonly parts: Parts;
  readonly whole: number;
  /** The spaces that all lines of its function begin with. */
  readonly indent: number;
}

function Row({ view, row, parts, whole, indent }: RowProps) {
  const { key, seconds = [], total = 0, syncs = 0 } = row;
  const { selection } = view.state;
  const sites = selection ? (view.source.details.get(selection)?.sites ?? []) : [];
  const isCurrent =
    (key && key === selection) || sites.some(({ file, line }) => file === row.file && line === row.line);
  const own = sum(seconds);
  const called = total - own > LEAST_SHARE * whole ? total - own : 0;
  const details = parts.flatMap(([part], at) => (seconds[at] ? `${part}: ${duration(seconds[at])}` : []));
  if (called) details.push(`in the lines that it calls: ${duration(called)}`);
  return (
    <button
      type="button"
      class="tx-line-time"
      aria-current={isCurrent}
      aria-disabled={!key}
      title={[row.text.trim(), ...details].join("\n")}
      onClick={() => key && view.goTo(key)}
    >
      <small>{row.line || ""}</small>
      <code>{row.text.slice(indent)}</code>
      {syncs > 0 && <mark title="The host waits for the device here, or would on a GPU">{plural(syncs, "wait")}</mark>}
      {own + called > LEAST_SHARE * whole && (
        <>
          <span class={called > own ? "tx-called" : undefined}>{duration(own + called)}</span>
          <span class="tx-time-bar">
            <Bar parts={parts} seconds={seconds} whole={whole} />
            <i class="tx-called" style={{ width: `${(100 * called) / whole}%` }} />
          </span>
        </>
      )}
    </button>
  );
}

export function TimedSource({ view, time: { parts, overhead, lines = [] } }: { view: Controller; time: WallTime }) {
  const whole = sum(parts.map(([, seconds]) => seconds));
  return (
    <section class="tx-scroll tx-timed" aria-label="Source" onKeyDown={(event) => rove(event, "button")}>
      <ul>
        {parts.map(([part, seconds]) => (
          <li key={part}>
            <i class="tx-swatch" style={paint(part)} />
            {part} <b>{duration(seconds)}</b>
          </li>
        ))}
        <li>
          <i class="tx-swatch tx-called" />
          in the lines that it calls
        </li>
      </ul>
      {[...groupBy(lines, ({ file }) => file)].map(([file, rows]) => (
        <div key={file}>
          <h4>{file || "Outside your code"}</h4>
          {functionsOf(rows).map(({ own, indent }) => (
            <div key={own[0]?.line} class="tx-function">
              {own[0]?.function && <h5>{own[0].function}</h5>}
              {own.map((row) => (
                <Row key={row.line} view={view} row={row} parts={parts} whole={whole} indent={indent} />
              ))}
            </div>
          ))}
        </div>
      ))}
      <p>Recording added {duration(overhead)}, which is left out.</p>
    </section>
  );
}
