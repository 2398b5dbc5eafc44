// Captures that are no longer what was traced.

import type { Controller } from "../controller";
import { whole } from "../format";
import type { TensorInfo } from "../wire";
import { Breakable } from "./text";

const MOST_LISTED = 8;
const STATUSES = {
  updated: "Changed by the traced code itself",
  mutated: "Changed in place since the trace",
  rebound: "The name means something else now",
  gone: "It no longer exists",
};
type Status = keyof typeof STATUSES;

/** A weight that the traced step itself updated does not count as stale. */
export const isStale = (status?: Status) => status !== undefined && status !== "updated";

/** A Python value has no id, and goes by its name. */
export function statusOf({ stale }: Controller, { id, name }: TensorInfo): Status | undefined {
  return Object.hasOwn(stale, id ?? name) ? stale[id ?? name]?.status : undefined;
}

export const staleCaptures = ({ stale }: Controller) => Object.values(stale).filter(({ status }) => isStale(status));

export function StatusMark({ status }: { status: Status }) {
  return (
    <mark class={isStale(status) ? "tx-mark" : "tx-mark tx-info"} title={STATUSES[status]}>
      {status}
    </mark>
  );
}

export function StaleList({ view }: { view: Controller }) {
  const stale = staleCaptures(view);
  return (
    <ul>
      {stale.slice(0, MOST_LISTED).map(({ name = "", status }) => (
        <li key={name} class="tx-tensor">
          <p>
            <Breakable text={name} /> <StatusMark status={status} />
          </p>
        </li>
      ))}
      {stale.length > MOST_LISTED && (
        <li class="tx-note">and {whole(stale.length - MOST_LISTED)} more, in the Captures tab</li>
      )}
    </ul>
  );
}
