// Reading and saving a notebook's outputs, and going to its cells.

import { Notification } from "@jupyterlab/apputils";
import type { ICellModel, ICodeCellModel } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { Output, Site } from "../viewer/wire";

export const MIME_TYPE = "application/vnd.torch-explorer+json";
const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";

export interface Shown {
  readonly cell: ICodeCellModel;
  readonly output: Output;
}

/** The number that each run of a cell had, by notebook. A cell shows only its last one. */
const runs = new WeakMap<object, Map<number, ICellModel>>();

export function rememberRuns(): void {
  NotebookActions.executed.connect((_, { notebook, cell }) => {
    const count = (cell.model as ICodeCellModel).executionCount;
    if (typeof count === "number") runs.set(notebook, (runs.get(notebook) ?? new Map()).set(count, cell.model));
  });
}

export function codeCells(notebook: NotebookPanel): ICodeCellModel[] {
  return [...(notebook.model?.cells ?? [])].filter((cell): cell is ICodeCellModel => cell.type === "code");
}

const outputsOf = ({ outputs }: ICodeCellModel) => Array.from({ length: outputs.length }, (_, at) => outputs.get(at));

/** Our outputs in a notebook, from top to bottom, whether or not they have been drawn yet. */
export function shownIn(notebook: NotebookPanel): Shown[] {
  return codeCells(notebook).flatMap((cell) =>
    outputsOf(cell)
      .map(({ data }) => data[MIME_TYPE] as unknown)
      .filter((output): output is Output => typeof (output as Output | undefined)?.header?.id === "string")
      .map((output) => ({ cell, output })),
  );
}

/** Scrolls to a cell, and puts the cursor on `line` (from 1) if there is one. */
export async function reveal(notebook: NotebookPanel, model: ICellModel, line?: number): Promise<void> {
  const { content } = notebook;
  const cell = content.widgets.find((widget) => widget.model === model);
  if (!cell) return;
  content.deselectAll();
  content.activeCellIndex = content.widgets.indexOf(cell);
  await content.scrollToCell(cell, line === undefined ? "start" : "smart");
  if (line === undefined) return;
  await cell.ready;
  cell.inputHidden = false;
  content.mode = "edit";
  cell.editor?.setCursorPosition({ line: Math.min(line, cell.editor.lineCount) - 1, column: 0 });
  cell.editor?.focus();
}

/** Goes to a line of `cell 4`. The cell may have been edited or run again since, and the kernel restarted. */
export async function jump(notebook: NotebookPanel, { file, line, text = "" }: Site): Promise<void> {
  const count = Number(/^cell (\d+)$/.exec(file)?.[1]);
  const cells = codeCells(notebook);
  const ran = runs.get(notebook.content)?.get(count);
  const numbered = [...cells.filter((cell) => cell.executionCount === count), ...cells.filter((cell) => cell === ran)];
  const wanted = text.trim().split("\n")[0] ?? "";
  const lineIn = (cell: ICellModel) => {
    const lines = cell.sharedModel.getSource().split("\n");
    return lines[line - 1]?.includes(wanted) ? line : lines.findIndex((other) => other.includes(wanted)) + 1;
  };
  const cell = (wanted ? [...numbered, ...cells].find(lineIn) : undefined) ?? numbered[0];
  if (cell) await reveal(notebook, cell, lineIn(cell) || line);
  else Notification.info(`This notebook no longer has ${file}.`, { autoClose: 5000 });
}

/**
 * Takes ipywidgets' MIME type out of our outputs. We draw them without it, and for a reader who lacks this extension
 * it would outrank the picture and the text, only to say "model not found".
 */
export function dropWidgetViews(notebook: NotebookPanel): void {
  for (const model of codeCells(notebook).flatMap(outputsOf)) {
    const { [WIDGET_MIME_TYPE]: widget, ...data } = model.data;
    if (widget && MIME_TYPE in data) model.setData({ data });
  }
}
