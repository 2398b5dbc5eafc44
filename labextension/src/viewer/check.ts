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

/** Gives the path to the first part of a value that does not fit, or null if all do. */
type Check = (value: unknown) => string | null;

const records = new Map<string, Check>();

function listCheck({ items, prefixItems }: Schema): Check {
  const [each, fixed] = [items && compiled(items), prefixItems?.map(compiled)];
  return (value) => {
    if (!Array.isArray(value) || (fixed && fixed.length !== value.length)) return "";
    for (let index = 0; index < value.length; index++) {
      const inner = ((fixed?.[index] ?? each) as Check)(value[index]);
      if (inner !== null) return `[${index}]${inner}`;
    }
    return null;
  };
}

function recordCheck({ properties = {}, required = [] }: Schema): Check {
  const fields = Object.entries(properties).map(([name, field]) => ({
    name,
    check: compiled(field),
    needed: required.includes(name),
  }));
  return (value) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) return "";
    for (const { name, check, needed } of fields) {
      const field = (value as Record<string, unknown>)[name];
      const inner = field === undefined && !needed ? null : check(field);
      if (inner !== null) return `.${name}${inner}`;
    }
    return null;
  };
}

/** A schema as a function, since a snapshot has a million parts to check before anything is drawn. */
function compiled(schema: Schema): Check {
  const { $ref, anyOf, type } = schema;
  if ($ref) {
    if (!records.has($ref)) records.set($ref, recordCheck((SCHEMAS as Record<string, Schema>)[$ref] as Schema));
    return records.get($ref) as Check;
  }
  if (anyOf)
    return anyOf.map(compiled).reduce((first, second) => (value) => (first(value) === null ? null : second(value)));
  if (type === "array") return listCheck(schema);
  if (schema.enum) return (value) => (schema.enum?.includes(value) ? null : "");
  if (type === "integer") return (value) => (Number.isInteger(value) ? null : "");
  return (value) => ((value === null ? "null" : typeof value) === type ? null : "");
}

function conforming<T>(data: unknown, record: string): T {
  const path = compiled({ $ref: record })(data);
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
