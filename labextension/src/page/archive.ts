// A worker that holds a page's whole snapshot and answers as a kernel would, so that its size never blocks the page.

import { messageOf } from "../viewer/format";
import { unpack } from "../viewer/read";
import { Source } from "../viewer/source";
import type { Request } from "../viewer/wire";

let reading: Promise<Source>;

async function reply(request: Request): Promise<unknown> {
  const source = await reading;
  if (request.type === "level") return source.level(request.key);
  if (request.type === "details") return source.describe(request.key);
  if (request.type === "search") return source.searchKnown(request.query);
  if (request.type === "table") return source.page(request);
  throw new Error(`A file has no answer to a ${request.type} request.`);
}

/** The first message is the packed snapshot. Each later one is a request, with a port for its answer. */
self.onmessage = ({ data, ports: [port] }: MessageEvent) => {
  if (port) {
    reply(data).then(
      (value) => port.postMessage({ value }),
      (error) => port.postMessage({ error: messageOf(error) }),
    );
  } else {
    reading = unpack(data).then((snapshot) => new Source(snapshot));
    // The first search builds the index. A failure is told to whoever asks.
    reading.then((source) => source.searchKnown("")).catch(() => {});
  }
};
