// Finds the cell that a trace calls `cell 4`. The number is not enough, since each run changes a cell's number, and
// after a restart another cell may have it.

import type { Place } from "../viewer";

export interface Candidate {
  readonly id: string;
  readonly count: number | null;
  readonly source: string;
  /** Its earlier runs, as pairs of its number and its source's checksum. */
  readonly runs: ReadonlyArray<readonly [number | null, number]>;
}

/** The CRC-32 that `CellRun.checksum` holds. */
export function checksum(source: string): number {
  let crc = ~0;
  for (const byte of new TextEncoder().encode(source.trim())) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

/** The line (from 1) of a source that has a place's text or assigns its variable, or 0. */
export function lineOf(source: string, { line, text = "", variable }: Place): number {
  const lines = source.split("\n");
  if (variable) {
    const targets = (code: string) => /^([^=(#]*?)(?::[^=]*|[-+*/@])?=(?!=)/.exec(code)?.[1]?.split(",") ?? [];
    return lines.findLastIndex((code) => targets(code).some((target) => target.trim() === variable)) + 1;
  }
  const wanted = text.trim().split("\n")[0];
  if (!wanted) return 0;
  return lines[line - 1]?.includes(wanted) ? line : lines.findIndex((code) => code.includes(wanted)) + 1;
}

/** The one cell that a place is in, or nothing if none or several could be it. */
export function findCell<Cell extends Candidate>(cells: readonly Cell[], place: Place): Cell | undefined {
  const { run, file } = place;
  const count = Number(/^cell (\d+)$/.exec(file)?.[1]);
  const runsOf = (cell: Cell) => [...cell.runs, [cell.count, checksum(cell.source)] as const];
  const hasLine = (cell: Cell) => lineOf(cell.source, place) > 0;
  // From the surest sign to the weakest. A trace that was read from a file has only its lines to go by.
  const signs: Array<(cell: Cell) => boolean> = run
    ? [
        (cell) => cell.id === run.id,
        (cell) => runsOf(cell).some(([number, source]) => number === count && source === run.checksum),
        (cell) => runsOf(cell).some(([, source]) => source === run.checksum),
        (cell) => !place.variable && hasLine(cell),
      ]
    : [hasLine];
  const found = signs.map((sign) => cells.filter(sign)).find(({ length }) => length > 0);
  return found?.length === 1 ? found[0] : undefined;
}
