// All that is known about the selected box, or about the whole trace while nothing is selected.

import type { ComponentChildren } from "preact";
import type { Controller } from "../controller";
import { isCell, placeOf, sentence } from "../format";
import { useAnswer, useTicks } from "../hooks";
import type { Details, Site, TensorInfo } from "../wire";
import { Findings } from "./Findings";
import { StaleList, staleCaptures } from "./Stale";
import { TensorList } from "./Tensors";
import { Breakable, Facts, Message, Pairs } from "./text";

const LISTS = [
  ["inputs", "Inputs"],
  ["outputs", "Outputs"],
  ["captures", "Captures"],
  ["parameters", "Parameters"],
  ["kept", "Backward keeps"],
  ["also_kept", "Also kept, and not counted here"],
  ["not_needed", "Backward does not need"],
] as const;
const STATE_ROLES = ["parameter", "buffer", "optimizer_state"];

function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section aria-label={title}>
      <h4>{title}</h4>
      {children}
    </section>
  );
}

function SourceLine({ site, onJump }: { site: Site; onJump?: (site: Site) => void }) {
  return (
    <div class="tx-source">
      {site.text && <code>{site.text}</code>}
      {onJump && isCell(site) ? (
        <button type="button" class="tx-link" onClick={() => onJump(site)}>
          {placeOf(site)}
        </button>
      ) : (
        <small>
          <Breakable text={placeOf(site)} />
        </small>
      )}
    </div>
  );
}

function Actions({ view, details }: { view: Controller; details: Details }) {
  const { node, counterpart } = details;
  const follow = (direction: "upstream" | "downstream") => (
    <button
      type="button"
      class="tx-button"
      aria-pressed={view.trail?.direction === direction}
      onClick={() => view.follow(node.key, direction)}
    >
      {sentence(direction)}
    </button>
  );
  return (
    <div class="tx-actions">
      {follow("upstream")}
      {follow("downstream")}
      {counterpart && (
        <button type="button" class="tx-button" title={counterpart.label} onClick={() => view.goTo(counterpart.key)}>
          {(node.phase ?? "forward") === "forward" ? "To backward" : "To forward"}
        </button>
      )}
    </div>
  );
}

/** A parameter is a capture too. This merges its two entries, so that the inspector lists it at most once. */
function withoutRepeats({ node, captures = [], parameters = [], omitted = [] }: Details) {
  const sample = node.key === "" || omitted.some(([field]) => field === "captures");
  const elsewhere = ({ name, role }: TensorInfo) =>
    (sample && STATE_ROLES.includes(role)) || parameters.some((other) => other.name === name);
  return {
    captures: captures.filter((capture) => !elsewhere(capture)),
    parameters: parameters.map((own) => {
      const capture = captures.find(({ name }) => name === own.name);
      return capture ? { ...own, id: capture.id, note: [own.note, capture.note].filter(Boolean).join(", ") } : own;
    }),
  };
}

function Body({ view, details }: { view: Controller; details: Details }) {
  const { sites = [], attributes = [], notices = [] } = details;
  const whole = details.node.key === "";
  const omitted = new Map(details.omitted);
  const lists = { ...details, ...withoutRepeats(details) };
  return (
    <>
      {whole && staleCaptures(view).length > 0 && (
        <Section title="Changed since the trace">
          <StaleList view={view} />
        </Section>
      )}
      <Findings notices={notices} onGo={whole ? (key) => view.goTo(key) : undefined} />
      {sites.length > 0 && (
        <Section title="Source">
          {sites.map((site) => (
            <SourceLine key={`${site.file} ${site.line}`} site={site} onJump={view.options.onJump} />
          ))}
        </Section>
      )}
      {LISTS.filter(([field]) => lists[field]?.length).map(([field, title]) => (
        <Section key={field} title={title}>
          <TensorList
            view={view}
            tensors={lists[field] ?? []}
            omitted={omitted.get(field) ?? 0}
            field={field}
            total={field === "kept" ? details.node.saved_bytes : null}
          />
        </Section>
      ))}
      {attributes.length > 0 && (
        <Section title="Arguments">
          <Pairs pairs={attributes} />
        </Section>
      )}
    </>
  );
}

export function Inspector({ view }: { view: Controller }) {
  const { source } = view;
  const key = view.state.selection ?? "";
  const answer = useAnswer(() => (source.details.has(key) ? null : source.describe(key)), [key, source.connected]);
  const slow = useTicks(answer.waiting) > 0;
  const node = source.nodes.get(key) ?? source.details.get(key)?.node;
  const details = source.details.get(key) ?? (node && { node });
  return (
    <aside class="tx-inspector" aria-label="Inspector">
      <div key={key} class="tx-scroll">
        {details && (
          <>
            <h3>
              {details.node.label} <small>{details.node.caption}</small>
            </h3>
            {details.module && details.module !== details.node.label && (
              <p class="tx-path">
                <Breakable text={details.module} />
              </p>
            )}
            <Facts node={details.node} peak={key ? null : view.overview.peak_bytes} />
            {key ? (
              <Actions view={view} details={details} />
            ) : (
              <p class="tx-note">Click a box to inspect it. Double-click opens it.</p>
            )}
            <Body view={view} details={details} />
          </>
        )}
        {slow && <p class="tx-note">{source.waiting}</p>}
        {key && answer.error && (
          <p class="tx-note">
            <Message text={answer.error} />
          </p>
        )}
      </div>
    </aside>
  );
}
