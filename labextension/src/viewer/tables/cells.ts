// How a table's cell reads. The exact value is its tooltip.

import { bytes, flops, number, seconds } from "../format";
import type { Cell } from "./query";

const UNITS: ReadonlyArray<readonly [RegExp, (value: number) => string]> = [
  [/share/, (value) => `${Math.round(100 * value)}%`],
  [/bytes/, bytes],
  [/flops/, flops],
  [/seconds/, seconds],
  [/^(id|line|index|step|op|producer)$|_(id|op)$/, String],
];

export const isPath = (column: string) => /^(name|module|group|(user_)?file)$/.test(column);

export function cellText(column: string, cell: Cell): string {
  if (cell === null) return "–";
  if (typeof cell === "boolean") return cell ? "True" : "False";
  return typeof cell === "string" ? cell : (UNITS.find(([names]) => names.test(column))?.[1] ?? number)(cell);
}
