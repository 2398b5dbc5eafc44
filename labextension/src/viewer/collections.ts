// Grouping and ranges of any length. `Map.groupBy` is too new, and `Math.max(...values)` overflows the stack.

export function groupBy<T, K>(items: Iterable<T>, keyOf: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

export const distinct = <T>(items: Iterable<T>): T[] => [...new Set(items)];
export const largest = (values: readonly number[], floor = -Infinity) => values.reduce((a, b) => Math.max(a, b), floor);
export const least = (values: readonly number[], ceiling = Infinity) =>
  values.reduce((a, b) => Math.min(a, b), ceiling);
export const clamp = (value: number, low: number, high: number) => Math.max(low, Math.min(high, value));
