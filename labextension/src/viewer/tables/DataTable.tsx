// A table of any length that sorts and filters. Only the rows on screen exist, and they are asked for by the page.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clamp, largest } from "../collections";
import { plural, whole } from "../format";
import { useAnswer, useSize, useTicks } from "../hooks";
import type { Table } from "../wire";
import { cellText } from "./cells";
import type { Cell, Query } from "./query";

const ROW = 26;
const PAGE = 50;
/** Browsers refuse much taller elements, so beyond this a pixel of scrolling is more than a pixel of rows. */
const TALLEST = 8_000_000;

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

function useWindow(total: number) {
  const scroller = useRef<HTMLDivElement>(null);
  const [top, setTop] = useState(0);
  const { height } = useSize(scroller);
  const fitting = Math.max(1, Math.floor(height / ROW) - 1);
  const pitch = Math.min(ROW, TALLEST / Math.max(1, total));
  const first = clamp(Math.floor(top / pitch), 0, Math.max(0, total - fitting));
  const show = (row: number) => {
    const start = clamp(first, row - fitting + 1, row);
    if (start !== first) scroller.current?.scrollTo({ top: Math.ceil(start * pitch) });
  };
  const length = Math.max(0, total - fitting) * pitch + (fitting + 2) * ROW;
  const onScroll = () => setTop(scroller.current?.scrollTop ?? 0);
  return {
    scroller,
    first,
    fitting,
    show,
    onScroll,
    length: total > fitting ? length : 0,
    offset: first * (pitch - ROW),
  };
}

export function DataTable(props: Props) {
  const { label, load, selection, onPick, onOpen } = props;
  const [order, setOrder] = useState<Order>({});
  const [filter, setFilter] = useState("");
  const [total, setTotal] = useState(props.table.total);
  const [cursor, setCursor] = useState(-1);
  const { scroller, first, fitting, show, onScroll, length, offset } = useWindow(total);
  const start = first - (first % PAGE);
  const count = PAGE * (2 + Math.ceil(fitting / PAGE));
  const answer = useAnswer(
    () => load({ ...order, filter, start, count }),
    [order, filter, start, count, props.table, props.version],
  );
  const page = answer.value;
  const slow = useTicks(answer.waiting) > 0;
  useLayoutEffect(() => page && setTotal(page.total), [page]);
  useLayoutEffect(() => {
    scroller.current?.scrollTo({ top: 0 });
    setCursor(-1);
  }, [order, filter]);

  const keyAt = (row: number) => page?.keys[row - (page.start ?? 0)];
  const pick = (row: number, act = onPick) => {
    const key = keyAt(row);
    setCursor(row);
    if (key) act?.(key);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: fitting,
      PageUp: -fitting,
      End: total,
      Home: -total,
      Enter: 0,
    };
    const by = steps[event.key as keyof typeof steps];
    if (by === undefined || event.target !== event.currentTarget) return;
    event.preventDefault();
    const row = clamp(cursor + by, 0, total - 1);
    show(row);
    pick(row, by === 0 ? onOpen : onPick);
  };
  const columns = columnsOf(props);
  const rows = Array.from({ length: clamp(total - first, 0, fitting + 2) }, (_, index) => first + index);
  const amount = filter ? `${whole(total)} of ${plural(props.table.total, "row")}` : plural(total, "row");
  const tracks = columns.map(({ width }) => `minmax(${width}px, ${width}fr)`).join(" ");
  return (
    <div class="tx-table">
      <div class="tx-table-bar">
        <input
          type="text"
          placeholder="Filter rows"
          aria-label="Filter rows"
          value={filter}
          onInput={(event) => setFilter(event.currentTarget.value)}
        />
        <span role="status">{answer.error ?? (slow ? props.waiting : (props.note ?? amount))}</span>
      </div>
      <section
        ref={scroller}
        class="tx-scroll"
        // biome-ignore lint/a11y/noNoninteractiveTabindex: the arrow keys move through the rows
        tabIndex={0}
        aria-label={label}
        onScroll={onScroll}
        onKeyDown={onKeyDown}
      >
        <table aria-rowcount={total + 1} style={{ "--tx-columns": tracks, height: length || undefined }}>
          <Head columns={columns} order={order} onOrder={setOrder} />
          <tbody style={{ translate: `0 ${first * ROW + offset}px` }}>
            {rows.map((row) => {
              const cells = page?.rows[row - (page.start ?? 0)];
              return (
                <tr
                  key={row}
                  aria-rowindex={row + 2}
                  aria-selected={Boolean(selection) && keyAt(row) === selection}
                  aria-current={row === cursor}
                  onClick={() => pick(row)}
                  onDblClick={() => pick(row, onOpen)}
                >
                  {columns.map(({ name, numeric }, index) => (
                    <td key={name} class={numeric ? "tx-number" : undefined} title={String(cells?.[index] ?? "")}>
                      {cells && (props.custom?.(name, cells) ?? cellText(name, cells[index] ?? null))}
                    </td>
                  ))}
                </tr>
              );
            })}
          </tbody>
        </table>
      </section>
    </div>
  );
}
