// Reads packed snapshots and saved files, and refuses what cannot be trusted to draw.

import { checkContrast, checkSnapshot, Refusal } from "./check";
import { bytes } from "./format";
import type { Contrast, Snapshot } from "./wire";

const FORMAT = "explorer";
const VERSION = 1;
/** As in explorer/graph/file.py. It is also about the longest text that a browser can hold. */
const LARGEST = 512 * 1024 ** 2;
const CHUNK_BYTES = 64 * 1024;

/** An HTML page's own packed snapshot or search table, or the text of an `.explorer.json` file. */
export interface Stored {
  readonly kind: "whole" | "search" | "file";
  /** The text in pieces, each small enough to hand to the worker without blocking the page. */
  readonly pieces: Iterable<string>;
}

const tooLarge = () => new Refusal(`it is larger than ${bytes(LARGEST)}`, "Trace less, as with --step or --max-ops.");

function parsed(text: string): Record<string, unknown> {
  if (text.length > LARGEST) throw tooLarge();
  let data: unknown;
  try {
    data = JSON.parse(text.replace(/^\ufeff/, ""));
  } catch {
    throw new Refusal("it is not valid JSON, and may have been cut short");
  }
  if (typeof data !== "object" || data === null) throw new Refusal("it is not a trace");
  return data as Record<string, unknown>;
}

/** The bytes of a binary string. A Blob would do, but in WebKit the worker of a local file cannot read one. */
function streamOf(binary: string): ReadableStream<BufferSource> {
  let done = 0;
  return new ReadableStream({
    pull(next) {
      const chunk = new Uint8Array(Math.min(CHUNK_BYTES, binary.length - done));
      for (let index = 0; index < chunk.length; index++) chunk[index] = binary.charCodeAt(done++);
      if (chunk.length > 0) next.enqueue(chunk);
      else next.close();
    },
  });
}

/** Undoes base64 and gzip, and stops as soon as the result is too large. */
async function inflated(packed: string): Promise<string> {
  let size = 0;
  const limit = new TransformStream<Uint8Array, Uint8Array>({
    transform(chunk, next) {
      size += chunk.length;
      if (size > LARGEST) throw tooLarge();
      next.enqueue(chunk);
    },
  });
  try {
    const gzip = streamOf(atob(packed));
    return await new Response(gzip.pipeThrough(new DecompressionStream("gzip")).pipeThrough(limit)).text();
  } catch {
    throw size > LARGEST ? tooLarge() : new Refusal("its packed data is damaged");
  }
}

/** Lets the page respond between two long steps. Unlike a timer, a message is not delayed in a background tab. */
export function afterPause<T>(value: T): Promise<T> {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(null);
  return new Promise((resolve) => {
    port1.onmessage = () => {
      port1.close();
      resolve(value);
    };
  });
}

const unpacked = (packed: string) => inflated(packed).then(parsed).then(afterPause);

/** Unpacks without checking the schema, for data in the same file as this script. gzip detects accidental damage. */
export const unpackOwn = <T>(packed: string) => unpacked(packed) as Promise<T>;

export const unpack = (packed: string): Promise<Snapshot> => unpacked(packed).then(checkSnapshot).then(afterPause);
export const unpackContrast = (packed: string): Promise<Contrast> =>
  unpacked(packed).then(checkContrast).then(afterPause);

export async function unpackAny(packed: string): Promise<Snapshot | Contrast> {
  const data = await unpacked(packed);
  return afterPause("left" in data ? checkContrast(data) : checkSnapshot(data));
}

/** Reads the text of an `.explorer.json` file. */
export async function readSaved(text: string): Promise<Snapshot> {
  const { format, version, view } = parsed(text);
  if (format !== FORMAT || !Number.isInteger(version) || Number(version) < 1) throw new Refusal("it is not a trace");
  if (Number(version) > VERSION) {
    const cause = `it has format version ${version}, and this viewer reads up to ${VERSION}`;
    throw new Refusal(cause, "Upgrade jupyter-torch-explorer.");
  }
  if (typeof view !== "string") throw new Refusal("it has no view");
  return unpack(view);
}
