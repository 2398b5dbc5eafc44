// The script of an exported HTML file.

import { mount, mountComparison, showRefusal, unpackAny } from "../viewer";

async function show(element: HTMLElement): Promise<void> {
  const packed = document.getElementById("explorer-data")?.textContent ?? "";
  const data = await unpackAny(packed.trim().replace(/^"|"$/g, ""));
  element.replaceChildren();
  if ("overview" in data) mount(element, { snapshot: data, fill: true });
  else mountComparison(element, { comparison: data, fill: true });
}

const element = document.getElementById("explorer") as HTMLElement;
element.style.cssText = "position:fixed;inset:0";
show(element).catch((error) => showRefusal(element, error));
