// Checks data against the schema of Python's records, and that its boxes form a tree.

import { clipped } from "./format";
import { type Contrast, SCHEMAS, type Snapshot } from "./wire";

/** The part of JSON Schema that msgspec writes for the records. */
interface Schema {
  readonly $ref?: string;
  readonly anyOf?: readonly Schema[];
  readonly enum?: readonly unknown[];
  readonly type?: string;
  readonly items?: Schema | false;
  readonly prefixItems?: readonly Schema[];
  readonly properties?: Readonly<Record<string, Schema>>;
  readonly required?: readonly string[];
}

const MOST_CHILDREN = 2000;
const DEEPEST = 500;

export class Refusal extends Error {
  constructor(cause: string, next = "Save it again from the trace.") {
    super(`This trace cannot be shown: ${cause}. ${next}`);
  }
}

/** The path to the first part of `value` that does not fit, or null if all do. */
function misfit(value: unknown, schema: Schema): string | null {
  if (schema.$ref) return misfit(value, (SCHEMAS as Record<string, Schema>)[schema.$ref] as Schema);
  if (schema.anyOf) return schema.anyOf.some((option) => misfit(value, option) === null) ? null : "";
  if (schema.enum) return schema.enum.includes(value) ? null : "";
  const type = value === null ? "null" : Array.isArray(value) ? "array" : typeof value;
  if (schema.type === "integer" ? !Number.isInteger(value) : type !== schema.type) return "";
  if (Array.isArray(value)) {
    if (schema.prefixItems && schema.prefixItems.length !== value.length) return "";
    for (let index = 0; index < value.length; index++) {
      const inner = misfit(value[index], schema.prefixItems?.[index] ?? (schema.items as Schema));
      if (inner !== null) return `[${index}]${inner}`;
    }
  } else if (schema.properties) {
    const fields = value as Record<string, unknown>;
    for (const name of schema.required ?? []) if (!(name in fields)) return `.${name}`;
    for (const name in fields) {
      const inner = Object.hasOwn(schema.properties, name)
        ? misfit(fields[name], schema.properties[name] as Schema)
        : null;
      if (inner !== null) return `.${name}${inner}`;
    }
  }
  return null;
}

function conforming<T>(data: unknown, record: string): T {
  const path = misfit(data, { $ref: record });
  if (path !== null) throw new Refusal(`view${path} is missing or has the wrong type`);
  return data as T;
}

function checkTree({ levels }: Snapshot): void {
  const name = (key: string) => JSON.stringify(clipped(key, 60));
  const parents = new Map<string, string>();
  for (const level of levels) {
    if (level.nodes.length > MOST_CHILDREN)
      throw new Refusal(`box ${name(level.key)} has over ${MOST_CHILDREN} children`);
    for (const { key } of level.nodes) {
      if (key === "" || parents.has(key)) throw new Refusal(`box ${name(key)} occurs twice`);
      parents.set(key, level.key);
    }
    for (const end of (level.edges ?? []).flatMap((edge) => [edge.source, edge.target])) {
      if (end !== null && parents.get(end) !== level.key)
        throw new Refusal(`an edge leads to ${name(end)}, which is not there`);
    }
  }
  if (new Set(levels.map(({ key }) => key)).size < levels.length) throw new Refusal("a box has two insides");
  for (const level of levels) {
    let key: string | undefined = level.key;
    for (let depth = 0; key && depth < DEEPEST; depth++) key = parents.get(key);
    if (key !== "") throw new Refusal(`box ${name(level.key)} is not within ${DEEPEST} levels of the top`);
  }
}

function consistent(snapshot: Snapshot): Snapshot {
  checkTree(snapshot);
  for (const [name, { columns, rows, total }] of snapshot.tables ?? []) {
    if (total < rows.length || rows.some((row) => row.length !== columns.length)) {
      throw new Refusal(`the rows of table ${JSON.stringify(clipped(name, 60))} do not match its size`);
    }
  }
  return snapshot;
}

export function checkSnapshot(data: unknown): Snapshot {
  return consistent(conforming(data, "Snapshot"));
}

export function checkContrast(data: unknown): Contrast {
  const contrast = conforming<Contrast>(data, "Contrast");
  for (const { snapshot } of [contrast.left, contrast.right]) consistent(snapshot);
  return contrast;
}
