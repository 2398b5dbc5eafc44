// A view's Graphviz worker, with a cache of its output for each DOT text.

import script from "./worker?inline";

type WorkerReply = { output: string; error?: undefined } | { error: string };

/** An idle worker is ended after this time. A notebook may hold dozens of views, and a worker takes some 20 MB. */
const IDLE_MS = 30_000;
let scriptUrl: string | undefined;
let spare: Worker | undefined;

function newWorker(): Worker {
  scriptUrl ??= URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  return new Worker(scriptUrl);
}

/** Starts the next view's worker, so that Graphviz loads while that view's data is being read. */
export function prepare(): void {
  spare ??= newWorker();
}

export class Engine {
  private worker: Worker | null = null;
  private idle: ReturnType<typeof setTimeout> | undefined;
  private readonly outputs = new Map<string, Promise<string>>();
  private queue: Array<{ dot: string; resolve: (output: string) => void; reject: (error: Error) => void }> = [];

  /** Starts the worker ahead of need. */
  warm(): Worker {
    clearTimeout(this.idle);
    this.idle = setTimeout(() => (this.queue.length > 0 ? this.warm() : this.stop()), IDLE_MS);
    if (!this.worker) {
      [this.worker, spare] = [spare ?? newWorker(), undefined];
      this.worker.onerror = () => this.stop("This page does not let the layout worker run.");
      this.worker.onmessage = ({ data }: MessageEvent<WorkerReply>) => {
        // After a failure the WebAssembly heap cannot be trusted.
        if (data.error === undefined) this.queue.shift()?.resolve(data.output);
        else this.stop(`Graphviz could not lay this out: ${data.error}`);
      };
    }
    return this.worker;
  }

  readonly run = (dot: string, format: "plain" | "svg" = "plain"): Promise<string> => {
    if (!this.outputs.has(dot)) {
      this.warm().postMessage({ dot, format });
      this.outputs.set(dot, new Promise((resolve, reject) => this.queue.push({ dot, resolve, reject })));
    }
    return this.outputs.get(dot) as Promise<string>;
  };

  /** Ends the worker, in the middle of a layout if need be. The next layout starts another. */
  stop(reason = "The layout was cancelled."): void {
    clearTimeout(this.idle);
    this.worker?.terminate();
    this.worker = null;
    for (const { dot, reject } of this.queue.splice(0)) {
      this.outputs.delete(dot);
      reject(new Error(reason));
    }
  }
}
