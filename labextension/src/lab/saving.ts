// What a notebook saves of our outputs: a model's tables and a trace's stale captures as they were last seen.

import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Answer, Content, Output } from "../viewer/wire";
import { hub, MIME_TYPE, WIDGET_MIME_TYPE } from "../widget/hub";
import type { Link } from "../widget/link";
import { codeCells, outputsOf } from "./notebook";

/**
 * The latest changes to each widget's output, by widget id. They are kept here and not in a view, since they must
 * outlive the kernel, and a notebook draws only the views that are on screen.
 */
const latest = new Map<string, { changes: Partial<Output>; text: string }>();

export function followWidgets(): void {
  const followed = new WeakSet<Link>();
  hub.events.addEventListener("links", () => {
    for (const [id, link] of hub.links) {
      if (!followed.has(link)) followWidget(id, link);
      followed.add(link);
    }
  });
}

function followWidget(id: string, link: Link): void {
  const { model } = link;
  const note = (changes: Partial<Output>) => latest.set(id, { changes, text: model.get("_summary") });
  if (model.get("_header").kind === "model") {
    const onMessage = (message: Answer | Content) => {
      if (message.type === "content") note({ packed: message.for_output ?? message.packed });
    };
    model.on("msg:custom", onMessage);
    // The model may have changed while no page was open. A failure means that the output stays as it is.
    link.request({ type: "content", for_output: true }).then(
      (packed) => note({ packed }),
      () => {},
    );
  } else if (model.get("_statuses_to_save") !== undefined) {
    const onChange = () => note({ statuses: model.get("_statuses_to_save") });
    model.on("change:_statuses_to_save", onChange);
    onChange();
  }
}

export const upToDate = (output: Output): Output => ({ ...output, ...latest.get(output.header?.id)?.changes });

export const forget = (id: string) => latest.delete(id);

/**
 * Brings our outputs up to date, and takes ipywidgets' MIME type out of them. We draw them without it, and for a reader
 * who lacks this extension it would outrank the picture and the text, only to say "model not found".
 */
export function prepareOutputs(notebook: NotebookPanel): void {
  for (const model of codeCells(notebook).flatMap(outputsOf)) {
    const { [WIDGET_MIME_TYPE]: widget, ...data } = model.data;
    const output = data[MIME_TYPE] as unknown as Output | undefined;
    if (!output) continue;
    const { packed, statuses } = upToDate(output);
    const text = latest.get(output.header?.id)?.text;
    if (text !== undefined && (packed !== output.packed || statuses !== output.statuses)) {
      model.setData({ data: { ...data, [MIME_TYPE]: upToDate(output) as unknown as typeof data, "text/plain": text } });
    } else if (widget) model.setData({ data });
  }
}
