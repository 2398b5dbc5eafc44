// Knows a saved trace by its content, since `save("t.json")` gives it a name that JupyterLab takes for plain JSON.

import type { JupyterFrontEnd } from "@jupyterlab/application";

export const FACTORY = "Torch Explorer";
/** A browser saves a second download as `step.explorer (1).json`. */
export const TRACE_NAME = /\.explorer[^.]*\.json$/;
const TRACE_START = /^\ufeff?\s*\{\s*"format"\s*:\s*"explorer"/;

/** Reopens a trace in our viewer. A file named `.explorer.json` is left alone: the user chose the JSON viewer for it. */
export function reopenTraces({ commands, docRegistry }: JupyterFrontEnd): void {
  docRegistry.addWidgetExtension("JSON", {
    createNew(widget, context) {
      void context.ready.then(async () => {
        if (TRACE_NAME.test(context.path) || !TRACE_START.test(context.model.toString().slice(0, 100))) return;
        await commands.execute("docmanager:open", { path: context.path, factory: FACTORY });
        widget.close();
      });
    },
  });
}
