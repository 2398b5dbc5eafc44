// All that is known about the selected box, or about the whole trace while nothing is selected.

import type { ComponentChildren } from "preact";
import type { Controller } from "../controller";
import * as format from "../format";
import { useAnswer, useTicks } from "../hooks";
import type { Details, Node, Site } from "../wire";
import { Findings } from "./Findings";
import { TensorList } from "./Tensors";

const LISTS = [
  ["inputs", "Inputs"],
  ["outputs", "Outputs"],
  ["captures", "Captures"],
  ["parameters", "Parameters"],
  ["kept", "Backward keeps"],
  ["not_needed", "Backward does not need"],
] as const;

function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section aria-label={title}>
      <h4>{title}</h4>
      {children}
    </section>
  );
}

/** A box's phase and amounts, where they are known and worth a word. */
export function Facts({ node }: { node: Node }) {
  const facts = [
    node.phase !== "forward" && node.phase,
    node.ops && node.kind !== "op" && format.plural(node.ops, "op"),
    node.parameters && `${format.count(node.parameters)} parameters`,
    node.saved_bytes && `${format.bytes(node.saved_bytes)} saved`,
    node.flops && format.flops(node.flops),
    node.seconds && format.seconds(node.seconds),
  ];
  return (
    <p class="tx-facts">
      {facts.filter(Boolean).map((fact) => (
        <span key={fact}>{fact}</span>
      ))}
    </p>
  );
}

function SourceLine({ site, onJump }: { site: Site; onJump?: (site: Site) => void }) {
  const place = `${site.file}, line ${site.line}`;
  return (
    <div class="tx-source">
      {site.text && <code>{site.text}</code>}
      {onJump && /^cell \d+$/.test(site.file) ? (
        <button type="button" class="tx-link" onClick={() => onJump(site)}>
          {place}
        </button>
      ) : (
        <small>{place}</small>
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
      {format.sentence(direction)}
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

/** A parameter is a capture too. It is listed once, with what both lists say of it. */
function withoutRepeats({ captures = [], parameters = [] }: Details) {
  return {
    captures: captures.filter(({ name }) => !parameters.some((other) => other.name === name)),
    parameters: parameters.map((own) => {
      const capture = captures.find(({ name }) => name === own.name);
      return capture ? { ...own, id: capture.id, note: [own.note, capture.note].filter(Boolean).join(", ") } : own;
    }),
  };
}

function Body({ view, details }: { view: Controller; details: Details }) {
  const { sites = [], attributes = [], notices = [] } = details;
  const omitted = new Map(details.omitted);
  const lists = { ...details, ...withoutRepeats(details) };
  return (
    <>
      <Findings notices={notices} />
      {sites.length > 0 && (
        <Section title="Source">
          {sites.map((site) => (
            <SourceLine key={`${site.file} ${site.line}`} site={site} onJump={view.options.onJump} />
          ))}
        </Section>
      )}
      {LISTS.filter(([field]) => details[field]?.length).map(([field, title]) => (
        <Section key={field} title={title}>
          <TensorList view={view} tensors={lists[field] ?? []} omitted={omitted.get(field) ?? 0} field={field} />
          {field === "captures" && !omitted.has(field) && lists.captures.length < (details.captures?.length ?? 0) && (
            <small>{lists.captures.length > 0 ? "and the" : "The"} parameters below</small>
          )}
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

export function Pairs({ pairs }: { pairs: ReadonlyArray<readonly [string, string]> }) {
  return (
    <dl class="tx-pairs">
      {pairs.flatMap(([name, text]) => [<dt key={name}>{name}</dt>, <dd key={`${name} is`}>{text}</dd>])}
    </dl>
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
            {details.module && details.module !== details.node.label && <p class="tx-path">{details.module}</p>}
            <Facts node={details.node} />
            {key ? (
              <Actions view={view} details={details} />
            ) : (
              <p class="tx-note">Click a box to inspect it, and double-click to open it.</p>
            )}
            <Body view={view} details={details} />
          </>
        )}
        {slow && <p class="tx-note">{source.waiting}</p>}
        {key && answer.error && <p class="tx-note">{answer.error}</p>}
      </div>
    </aside>
  );
}
