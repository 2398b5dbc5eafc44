// The command "Trace this cell".

import { type ISessionContextDialogs, Notification } from "@jupyterlab/apputils";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { codeCells } from "./notebook";

/** Writes the magics into the notebook, so that it runs the same way from the top, and runs the active cell. */
export async function traceCell(notebook: NotebookPanel, dialogs?: ISessionContextDialogs): Promise<void> {
  const { content, sessionContext } = notebook;
  const cell = content.activeCell;
  if (cell?.model.type !== "code") return;
  const text = cell.model.sharedModel;
  if (!/^\s*%%trace\b/.test(text.getSource())) text.updateSource(0, 0, "%%trace\n");
  if (!codeCells(notebook).some((other) => /^\s*%(re)?load_ext +explorer\b/m.test(other.sharedModel.getSource()))) {
    content.model?.sharedModel.insertCell(content.activeCellIndex, { cell_type: "code", source: "%load_ext explorer" });
    content.activeCellIndex = content.widgets.indexOf(cell);
  }
  await sessionContext.ready;
  const loading = sessionContext.session?.kernel?.requestExecute({
    code: "%load_ext explorer",
    silent: true,
    stop_on_error: false,
  });
  loading?.done.then(
    ({ content: reply }) => {
      if (reply.status !== "error") return;
      Notification.error(`This kernel cannot load jupyter-torch-explorer: ${reply.evalue}`, { autoClose: false });
    },
    () => {}, // the kernel was restarted, which the cell shows by itself
  );
  await NotebookActions.runCells(content, [cell], sessionContext, dialogs);
}
