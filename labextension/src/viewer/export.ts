// Saves the graph as it is drawn, with the same boxes open and the same colours, as a file that needs no style sheet.

import type { Frame } from "./layout/scene";

const SHAPE_STYLES = ["fill", "stroke", "stroke-width", "stroke-dasharray", "stroke-linecap", "stroke-linejoin"];
const TEXT_STYLES = ["fill", "font-family", "font-size", "font-weight", "font-style", "text-anchor"];
/** Browsers give an empty image for a canvas that is much larger. */
const [LONGEST_SIDE, MOST_PIXELS] = [16_000, 100e6];
/** Characters that XML forbids. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what is being removed
const FORBIDDEN = /[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]/g;

/** Turns any CSS colour into `#rrggbb`, since drawing programs do not know `oklab()`. */
function plainColours(): (colour: string) => string {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const known = new Map([["none", "none"]]);
  return (colour) => {
    if (context && !known.has(colour)) {
      context.clearRect(0, 0, 1, 1);
      context.fillStyle = colour;
      context.fillRect(0, 0, 1, 1);
      const [red = 0, green = 0, blue = 0, alpha] = context.getImageData(0, 0, 1, 1).data;
      known.set(colour, alpha ? `#${((red << 16) | (green << 8) | blue).toString(16).padStart(6, "0")}` : "none");
    }
    return known.get(colour) ?? colour;
  };
}

function standalone(picture: SVGSVGElement, { width, height }: Frame): string {
  const copy = picture.cloneNode(true) as SVGSVGElement;
  const [plain, originals] = [plainColours(), picture.querySelectorAll("*")];
  copy.querySelectorAll("*").forEach((element, index) => {
    const style = getComputedStyle(originals[index] as Element);
    for (const name of { text: TEXT_STYLES, rect: SHAPE_STYLES, path: SHAPE_STYLES }[element.tagName] ?? []) {
      const value = style.getPropertyValue(name);
      element.setAttribute(name, name === "fill" || name === "stroke" ? plain(value) : value);
    }
    // Not every program knows `dominant-baseline`.
    if (element.tagName === "text") element.setAttribute("dy", "0.35em");
    if (style.opacity !== "1") element.setAttribute("opacity", style.opacity);
    for (const name of ["class", "style", "data-action", "data-open"]) element.removeAttribute(name);
    if (element.tagName === "title") element.remove();
  });
  const ground = document.createElementNS(copy.namespaceURI, "rect");
  const fill = plain(getComputedStyle(picture).backgroundColor);
  for (const [name, value] of Object.entries({ width, height, fill })) ground.setAttribute(name, String(value));
  for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) {
    copy.setAttribute(name, String(value));
  }
  copy.removeAttribute("class");
  copy.prepend(ground);
  return new XMLSerializer().serializeToString(copy).replace(FORBIDDEN, "\ufffd");
}

async function rasterised(svg: Blob, { width, height }: Frame): Promise<Blob> {
  const scale = Math.min(2, LONGEST_SIDE / Math.max(width, height), Math.sqrt(MOST_PIXELS / (width * height)));
  const image = new Image();
  image.src = URL.createObjectURL(svg);
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}

export async function exportPicture(picture: SVGSVGElement, frame: Frame, name: string, format: "svg" | "png") {
  const svg = new Blob([standalone(picture, frame)], { type: "image/svg+xml" });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(format === "svg" ? svg : await rasterised(svg, frame));
  link.download = `${name.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60) || "trace"}.${format}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10_000);
}
