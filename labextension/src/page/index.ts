// The script of an exported HTML file. It draws a small snapshot at once, and reads the whole one behind it.

import { Archive, mount, mountComparison, prepare, showRefusal, unpackAny } from "../viewer";
import type { Kernel } from "../viewer/source";

const HEAD_START_MS = 400;

/** The text of a data element, which is one JSON string of base64. */
const packedIn = (element: Element | null) => element?.textContent?.trim().slice(1, -1) ?? "";

function* piecesOf(elements: Iterable<Element>): Iterable<string> {
  for (const element of elements) yield packedIn(element);
}

const parsed = new Promise((resolve) => {
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", resolve);
  else resolve(null);
});

async function later(kind: "whole" | "search") {
  await parsed;
  const elements = [...document.getElementsByClassName(`explorer-${kind}`)];
  if (!elements[0]) throw new Error("This file holds only the upper levels of the trace, and may have been cut short.");
  return { kind, pieces: piecesOf(elements) };
}

async function show(element: HTMLElement): Promise<void> {
  prepare();
  const data = await unpackAny(packedIn(document.getElementById("explorer-data")));
  element.replaceChildren();
  if ("left" in data) return mountComparison(element, { comparison: data, fill: true });
  // Reading a large trace keeps its worker busy for seconds, so searches have a worker of their own.
  const whole = new Archive(() => later("whole"));
  const search = new Archive(() => later("search"));
  const kernel: Kernel = {
    saved: true,
    request: (message) => (message.type === "search" ? search : whole).request(message),
  };
  mount(element, { snapshot: data, kernel, fill: true });
  // The first layout should not have to share the processor with them. A failure shows at the first request.
  setTimeout(() => Promise.allSettled([search.open(), whole.open()]), HEAD_START_MS);
}

const element = document.getElementById("explorer") as HTMLElement;
element.style.cssText = "position:fixed;inset:0";
document.documentElement.style.colorScheme = "light dark";
show(element).catch((error) => showRefusal(element, error));
