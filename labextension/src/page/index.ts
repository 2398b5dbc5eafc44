// The script of an exported HTML file. It draws a small snapshot at once, and reads the whole one behind it.

import { type Kernel, mount, mountComparison, prepare, showRefusal, unpackAny } from "../viewer";
import archiveScript from "./archive?inline";

const HEAD_START_MS = 400;

/** The text of a data element, which is one JSON string of base64. */
const packedIn = (id: string) => document.getElementById(id)?.textContent?.trim().slice(1, -1);

const parsed = new Promise((resolve) => {
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", resolve);
  else resolve(null);
});

async function openArchive(): Promise<Worker> {
  await parsed;
  const packed = packedIn("explorer-whole");
  if (!packed) throw new Error("This file holds only the upper levels of the trace, and may have been cut short.");
  const worker = new Worker(URL.createObjectURL(new Blob([archiveScript], { type: "text/javascript" })));
  worker.postMessage(packed);
  return worker;
}

function archive(): Kernel {
  let opening: Promise<Worker> | undefined;
  const open = () => (opening ??= openArchive());
  // The first layout should not have to share the processor with it.
  setTimeout(() => open().catch(() => {}), HEAD_START_MS);
  return {
    saved: true,
    async request(message) {
      const { port1, port2 } = new MessageChannel();
      (await open()).postMessage(message, [port2]);
      const { data } = await new Promise<MessageEvent>((resolve) => {
        port1.onmessage = resolve;
      });
      port1.close();
      if ("error" in data) throw new Error(data.error);
      return data.value;
    },
  };
}

async function show(element: HTMLElement): Promise<void> {
  prepare();
  const data = await unpackAny(packedIn("explorer-data") ?? "");
  element.replaceChildren();
  if ("overview" in data) mount(element, { snapshot: data, kernel: archive(), fill: true });
  else mountComparison(element, { comparison: data, fill: true });
}

const element = document.getElementById("explorer") as HTMLElement;
element.style.cssText = "position:fixed;inset:0";
show(element).catch((error) => showRefusal(element, error));
