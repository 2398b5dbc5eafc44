// A table of any length that sorts and filters. Only the rows on screen exist, and they are asked for by the page.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { clamp, largest } from "../collections";
import { plural, whole } from "../format";
import { useAnswer, useTicks } from "../hooks";
import type { Table } from "../wire";
import { cellText } from "./cells";
import type { Cell, Query } from "./query";
import { useScrolling } from "./scrolling";

const PAGE = 50;

export interface Props {
  readonly label: string;
  /** The first rows, which decide the columns' widths. */
  readonly table: Table;
  readonly load: (query: Query) => Promise<Table>;
  /** Rows are asked for again when this changes, or the table. */
  readonly version?: unknown;
  readonly selection?: string | null;
  readonly onPick?: (key: string) => void;
  readonly onOpen?: (key: string) => void;
  readonly note?: string;
  /** What to say while rows are slow to come. */
  readonly waiting?: string;
  /** Draws a cell as something other than text. */
  readonly custom?: (column: string, row: readonly Cell[]) => ComponentChildren;
  readonly widths?: Readonly<Record<string, number>>;
}

function columnsOf({ table, widths }: Props) {
  const sample = table.rows.slice(0, 200);
  return table.columns.map((name, index) => {
    const cells = sample.map((row) => row[index] ?? null);
    const letters = largest(
      cells.map((cell) => cellText(name, cell).length),
      5,
    );
    const width = widths?.[name] ?? clamp(Math.max(letters, name.length + 2) * 6.9 + 20, 56, 340);
    return { name, width, numeric: !widths?.[name] && cells.some((cell) => typeof cell === "number") };
  });
}

type Column = ReturnType<typeof columnsOf>[number];
type Order = Pick<Query, "sort" | "descending">;

function Head({ columns, order, onOrder }: { columns: Column[]; order: Order; onOrder: (order: Order) => void }) {
  return (
    <thead>
      <tr>
        {columns.map(({ name, numeric }) => {
          const direction = order.sort === name ? (order.descending ? "descending" : "ascending") : undefined;
          // Amounts are first sorted largest first, then the other way, then not at all.
          const next = !direction ? numeric : order.descending === numeric ? !numeric : null;
          return (
            <th key={name} scope="col" aria-sort={direction} class={numeric ? "tx-number" : undefined}>
              <button type="button" onClick={() => onOrder(next === null ? {} : { sort: name, descending: next })}>
                {name}
              </button>
            </th>
          );
        })}
      </tr>
    </thead>
  );
}

function Cells({ columns, cells, custom }: { columns: Column[]; cells?: readonly Cell[] } & Pick<Props, "custom">) {
  return columns.map(({ name, numeric }, index) => (
    <td key={name} class={numeric ? "tx-number" : undefined} title={String(cells?.[index] ?? "")}>
      {cells && (custom?.(name, cells) ?? cellText(name, cells[index] ?? null))}
    </td>
  ));
}

/** The rows around those on screen, and a cursor among them. It starts at the selection, if that is a held row. */
function useRows({ table, load, version, selection, onPick, onOpen }: Props, order: Order, filter: string) {
  const [total, setTotal] = useState(table.total);
  const [cursor, setCursor] = useState(-1);
  const scrolling = useScrolling(total);
  const { first, fitting, show } = scrolling;
  const [start, count] = [first - (first % PAGE), PAGE * (2 + Math.ceil(fitting / PAGE))];
  const answer = useAnswer(
    () => load({ ...order, filter, start, count }),
    [order, filter, start, count, table, version],
  );
  const page = answer.value;
  useLayoutEffect(() => page && setTotal(page.total), [page]);
  useLayoutEffect(() => {
    const row = selection && !order.sort && !filter ? table.keys.indexOf(selection) : -1;
    setCursor(row);
    show(Math.max(0, row));
  }, [order, filter]);

  const keyAt = (row: number) => page?.keys[row - (page.start ?? 0)];
  const pick = (row: number, open = false) => {
    const key = keyAt(row);
    setCursor(row);
    if (key) (open ? onOpen : onPick)?.(key);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const jumps = { PageDown: fitting, PageUp: -fitting, End: total, Home: -total };
    const by = { ArrowDown: 1, ArrowUp: -1, Enter: 0, ...jumps }[event.key];
    if (by === undefined || event.target !== event.currentTarget) return;
    event.preventDefault();
    const row = clamp(cursor + by, 0, total - 1);
    show(row);
    pick(row, by === 0);
  };
  const cellsAt = (row: number) => page?.rows[row - (page.start ?? 0)];
  return { ...scrolling, answer, total, cursor, keyAt, cellsAt, pick, onKeyDown };
}

function FilterBar(props: { filter: string; onFilter: (filter: string) => void; status?: string }) {
  return (
    <div class="tx-table-bar">
      <input
        type="text"
        placeholder="Filter rows"
        aria-label="Filter rows"
        value={props.filter}
        onInput={(event) => props.onFilter(event.currentTarget.value)}
      />
      <span role="status">{props.status}</span>
    </div>
  );
}

export function DataTable(props: Props) {
  const [order, setOrder] = useState<Order>({});
  const [filter, setFilter] = useState("");
  const list = useRows(props, order, filter);
  const slow = useTicks(list.answer.waiting) > 0;
  const columns = columnsOf(props);
  const amount = (filter ? `${whole(list.total)} of ` : "") + plural(props.table.total, "row");
  const tracks = columns.map(({ width }) => `minmax(${width}px, ${width}fr)`).join(" ");
  return (
    <div class="tx-table">
      <FilterBar
        filter={filter}
        onFilter={setFilter}
        status={list.answer.error ?? (slow ? props.waiting : (props.note ?? amount))}
      />
      <section
        ref={list.scroller}
        class="tx-scroll"
        // biome-ignore lint/a11y/noNoninteractiveTabindex: the arrow keys move through the rows
        tabIndex={0}
        aria-label={props.label}
        onScroll={list.onScroll}
        onKeyDown={list.onKeyDown}
      >
        <table aria-rowcount={list.total + 1} style={{ "--tx-columns": tracks, height: list.length }}>
          <Head columns={columns} order={order} onOrder={setOrder} />
          <tbody style={{ translate: `0 ${list.offset}px` }}>
            {list.rows.map((row) => (
              <tr
                key={row}
                aria-rowindex={row + 2}
                aria-selected={Boolean(props.selection) && list.keyAt(row) === props.selection}
                aria-current={row === list.cursor}
                onClick={() => list.pick(row)}
                onDblClick={() => list.pick(row, true)}
              >
                <Cells columns={columns} cells={list.cellsAt(row)} custom={props.custom} />
              </tr>
            ))}
          </tbody>
        </table>
      </section>
    </div>
  );
}
