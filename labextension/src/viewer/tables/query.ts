// Sorting, filtering and paging of a table that the browser holds, as the kernel does for the others.

import type { Table, TableRequest } from "../wire";

export type Cell = Table["rows"][number][number];
export type Query = Omit<TableRequest, "type" | "name">;

let collator: Intl.Collator | undefined;
const lastOrder = new WeakMap<Table, { id: string; order: number[] }>();

function compare(a: Cell, b: Cell, sign: number): number {
  collator ??= new Intl.Collator("en", { numeric: true }); // slow to make, so not as the page loads
  if (a === null || b === null) return Number(a === null) - Number(b === null); // the unknown is last either way
  if (typeof a === "string" && typeof b === "string") return sign * collator.compare(a, b);
  if (typeof a === "string" || typeof b === "string") return typeof a === "string" ? sign : -sign; // "nan" among numbers
  return sign * (Number(a) - Number(b));
}

function ordered(table: Table, { sort, descending, filter = "" }: Query): number[] {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  let order = table.rows.map((_, index) => index);
  if (words.length > 0) {
    order = order.filter((index) => {
      const text = table.rows[index]?.join("\n").toLowerCase() ?? "";
      return words.every((word) => text.includes(word));
    });
  }
  const column = sort ? table.columns.indexOf(sort) : -1;
  const cell = (index: number) => table.rows[index]?.[column] ?? null;
  return column < 0 ? order : order.sort((a, b) => compare(cell(a), cell(b), descending ? -1 : 1));
}

export function localPage(table: Table, query: Query): Table {
  const id = JSON.stringify([query.sort, query.descending, query.filter]);
  const last = lastOrder.get(table);
  const order = last?.id === id ? last.order : ordered(table, query);
  lastOrder.set(table, { id, order });
  const { start = 0, count = order.length } = query;
  const picked = order.slice(start, start + count);
  return {
    columns: table.columns,
    rows: picked.map((index) => table.rows[index] ?? []),
    keys: picked.map((index) => table.keys[index] ?? null),
    total: order.length,
    start,
  };
}
