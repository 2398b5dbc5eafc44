// Which positions of a box's output move when one position of an input is changed, as a heat map.

import { useEffect, useState } from "preact/hooks";
import { largest } from "../collections";
import { messageOf, number, whole } from "../format";
import { useAnswer } from "../hooks";
import type { Source } from "../source";
import type { InfluenceChoices, InfluenceRequest, InfluenceRows } from "../wire";
import { Message } from "./text";
import { Cells } from "./Value";

type InfluenceQuery = Omit<InfluenceRequest, "start">;
const UNKNOWN = [128, 128, 128, 160];
/** The opacity of the smallest influence, so that it can be told from no influence. */
const FAINTEST = 0.3;

/** Asks for rows until there are `height`, or `running` ends. */
function useRows(source: Source, question: InfluenceQuery, height: number, running: boolean) {
  const [map, setMap] = useState<InfluenceRows & { error?: string }>({ rows: [] });
  const start = map.rows.length;
  useEffect(() => {
    if (!running || start >= height) return;
    let current = true;
    source.influence({ ...question, start }).then(
      ({ rows, reason, note }) =>
        current && setMap({ rows: [...map.rows, ...rows], reason: map.reason ?? reason, note }),
      (error) => current && setMap({ ...map, error: messageOf(error) }),
    );
    return () => {
      current = false;
    };
  }, [start, running]);
  return map;
}

function InfluenceMap(props: { source: Source; question: InfluenceQuery; height: number; width: number }) {
  const { source, question, height, width } = props;
  const [running, setRunning] = useState(true);
  const [pointed, setPointed] = useState<readonly [number, number] | null>(null);
  const { rows, reason, note, error } = useRows(source, question, height, running);
  if (error)
    return (
      <p class="tx-note" role="alert">
        <Message text={error} />
      </p>
    );
  const most = largest(
    rows.map((row) =>
      largest(
        row.map((moved) => moved ?? 0),
        0,
      ),
    ),
    0,
  );
  const pixel = (moved: number | null) =>
    moved === null ? UNKNOWN : [240, 110, 30, moved && 255 * (FAINTEST + ((1 - FAINTEST) * moved) / most)];
  const moved = pointed ? rows[pointed[0]]?.[pointed[1]] : undefined;
  const key = most > 0 ? `blank 0, orange up to ${number(most)}` : "blank 0";
  return (
    <>
      {rows.length > 0 && (
        <Cells label="Influence map" cells={rows} pixel={pixel} rows={height} columns={width} onPoint={setPointed} />
      )}
      <p class="tx-axis" role="status">
        <span>
          {moved !== undefined
            ? `${pointed?.[0]} moves ${pointed?.[1]} by ${moved === null ? "an unknown amount" : number(moved)}`
            : rows.length < height
              ? `${whole(rows.length)} of ${whole(height)} rows`
              : `${key}${reason ? ", grey unknown" : ""}`}
        </span>
        {rows.length < height && (
          <button type="button" class="tx-link" onClick={() => setRunning(!running)}>
            {running ? "Stop" : "Go on"}
          </button>
        )}
      </p>
      {[reason, note].map(
        (text) =>
          text && (
            <small key={text}>
              <Message text={text} />
            </small>
          ),
      )}
    </>
  );
}

function Dimension(props: { label: string; shape: readonly number[]; dim: number; onPick: (dim: number) => void }) {
  const { label, shape, dim, onPick } = props;
  return (
    <select aria-label={label} value={dim} onChange={(event) => onPick(Number(event.currentTarget.value))}>
      {shape.map((size, at) => (
        <option key={at} value={at}>{`dim ${at} (${whole(size)})`}</option>
      ))}
    </select>
  );
}

/** The target's dimension that most likely holds the same positions: the same one, unless only another is as long. */
function counterpart(from: readonly number[], dim: number, to: readonly number[]): number {
  const equal = to.indexOf(from[dim] as number);
  return to[dim] === from[dim] || equal < 0 ? Math.min(dim, to.length - 1) : equal;
}

function Pickers({ source, target, choices }: { source: Source; target: number; choices: InfluenceChoices }) {
  const [picked, pick] = useState<{ input: number; from?: number; to?: number }>({ input: 0 });
  const [input, { shape }] = [choices.sources[picked.input], choices];
  if (shape.length === 0)
    return <p class="tx-note">This tensor has no positions. Pick one from before it was reduced.</p>;
  if (!input) return <p class="tx-note">No input with positions comes before this tensor.</p>;
  const from =
    picked.from ??
    Math.max(
      0,
      input.shape.findIndex((size) => size > 1),
    );
  const to = picked.to ?? counterpart(input.shape, from, shape);
  const question: InfluenceQuery = { type: "influence", source: input.id, target, dims: [from, to] };
  return (
    <>
      <div class="tx-influence">
        <span>Change</span>
        <select
          aria-label="Input"
          value={picked.input}
          onChange={(event) => pick({ input: Number(event.currentTarget.value) })}
        >
          {choices.sources.map(({ id, name, shape }, at) => (
            <option key={id} value={at}>{`${name} [${shape.join(", ")}]`}</option>
          ))}
        </select>
        <span title="Each row changes one position of the input">Rows</span>
        <Dimension
          label="Input's dimension"
          shape={input.shape}
          dim={from}
          onPick={(dim) => pick({ input: picked.input, from: dim })}
        />
        <span title="Each column is a position of this output">Columns</span>
        <Dimension label="Output's dimension" shape={shape} dim={to} onPick={(dim) => pick({ ...picked, to: dim })} />
      </div>
      <InfluenceMap
        key={JSON.stringify(question)}
        source={source}
        question={question}
        height={input.shape[from] ?? 0}
        width={shape[to] ?? 0}
      />
    </>
  );
}

export function Influence({ source, box, id }: { source: Source; box: string; id: number }) {
  const { value, error } = useAnswer(() => source.influenceChoices(box, id), [box, id, source.live]);
  return (
    <div class="tx-value">
      {value ? (
        <Pickers source={source} target={id} choices={value} />
      ) : (
        <p class="tx-note" role={error ? "alert" : undefined}>
          <Message text={error ?? source.waiting} />
        </p>
      )}
    </div>
  );
}
