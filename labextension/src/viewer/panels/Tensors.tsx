// The inspector's lists of tensors.

import { useState } from "preact/hooks";
import type { Controller } from "../controller";
import { bytes, whole } from "../format";
import type { Tensor } from "../wire";
import { StatsLine, Value } from "./Value";

const AT_FIRST = 6;
const STATUSES = {
  updated: "was written by the traced code itself",
  mutated: "has been changed in place since",
  rebound: "names something else now",
  gone: "no longer exists",
};

/** A weight that the traced step updated has changed, but that is no news. */
export const isStale = (status: string) => status !== "same" && status !== "updated";

/** A Python value has no id, and goes by its name. */
const statusOf = ({ stale }: Controller, { id, name }: Tensor) =>
  (Object.hasOwn(stale, id ?? name) && stale[String(id ?? name)]) || "same";

/** Lets a long path wrap at its dots. */
const breakable = (name: string) => name.split(/(?<=\.)/).flatMap((part, index) => [part, <wbr key={index} />]);

function Note({ view, text }: { view: Controller; text: string }) {
  const { onJump } = view.options;
  const [, file, line = "1"] = /\b(cell \d+)(?:, line (\d+))?/.exec(text) ?? [];
  return file && onJump ? (
    <button type="button" class="tx-link" onClick={() => onJump({ file, line: Number(line) })}>
      {text}
    </button>
  ) : (
    <small>{text}</small>
  );
}

function Row({ view, tensor, field }: { view: Controller; tensor: Tensor; field: string }) {
  const [shown, setShown] = useState(false);
  const { id, name, meta, nbytes, stats, note } = tensor;
  // The whole trace's inputs are boxes of the same names.
  const links = (tensor.links ?? []).filter(({ label }) => view.state.selection !== null || label !== name);
  const status = statusOf(view, tensor);
  const loadable = id !== null && field !== "not_needed";
  return (
    <li class="tx-tensor">
      <div>
        <b>{breakable(name)}</b>
        {status !== "same" && (
          <mark class={isStale(status) ? "tx-stale" : "tx-stale tx-info"} title={`${name} ${STATUSES[status]}`}>
            {" "}
            {isStale(status) ? status : "mutated"}
          </mark>
        )}

        {loadable && (
          <button type="button" class="tx-link" aria-expanded={shown} onClick={() => setShown(!shown)}>
            {shown ? "Hide" : "Values"}
          </button>
        )}
      </div>
      <p>
        <code>{meta}</code> {typeof nbytes === "number" && <small class="tx-size">{bytes(nbytes)}</small>}
      </p>
      {stats && !shown && <StatsLine stats={stats} />}
      {note && <Note view={view} text={note} />}
      {links.length > 0 && (
        <p class="tx-links">
          {field === "inputs" ? "from" : field === "outputs" && "to"}
          {links.map(({ key, label }) => (
            <button key={key} type="button" class="tx-link" title={label} onClick={() => view.goTo(key)}>
              {label}
            </button>
          ))}
        </p>
      )}
      {shown && id !== null && <Value source={view.source} id={id} />}
    </li>
  );
}

export function TensorList(props: { view: Controller; tensors: readonly Tensor[]; omitted: number; field: string }) {
  const { view, tensors, omitted, field } = props;
  const [all, setAll] = useState(tensors.length <= AT_FIRST + 2);
  const rows = tensors.map((tensor, index) => ({ tensor, index }));
  const shown = rows.filter(({ tensor, index }) => all || index < AT_FIRST || isStale(statusOf(view, tensor)));
  return (
    <ul>
      {shown.map(({ tensor, index }) => (
        <Row key={index} view={view} tensor={tensor} field={field} />
      ))}
      {shown.length < tensors.length ? (
        <li>
          <button type="button" class="tx-link" onClick={() => setAll(true)}>
            Show {whole(tensors.length - shown.length)} more
          </button>
        </li>
      ) : (
        omitted > 0 && (
          <li class="tx-note">
            and {whole(omitted)} more{field === "captures" && ", counting parameters and buffers"}
          </li>
        )
      )}
    </ul>
  );
}
