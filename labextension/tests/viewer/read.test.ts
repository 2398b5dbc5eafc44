import { readFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { expect, test } from "vitest";
import { Refusal } from "../../src/viewer/check";
import { readSaved, unpack } from "../../src/viewer/read";
import { dice, gpt2, laidOut, packed } from "./samples";

const node = (key: string) => ({ key, kind: "op", label: key });
const view = (...levels: unknown[]) => ({ overview: { root: node("") }, levels });
const pack = (content: unknown) => gzipSync(JSON.stringify(content), { level: 1 }).toString("base64");
const file = (content: unknown, version = 1) => JSON.stringify({ format: "explorer", version, view: pack(content) });

test("format version 1 opens whole", async () => {
  const fixture = new URL("../../../tests/graph/version-1.explorer.json", import.meta.url);
  const { overview, levels, details, tables } = await readSaved(readFileSync(fixture, "utf8"));
  expect(overview.root.ops).toBe(45);
  expect(levels.find(({ key }) => key === "model")?.nodes.map(({ label }) => label)).toEqual(["0", "1", "2"]);
  expect(details).toHaveLength(levels.flatMap(({ nodes }) => nodes).length + 1);
  expect(new Map(tables).get("ops")?.rows).toHaveLength(45);
});

test("a BOM, CRLF and indenting change nothing", async () => {
  const text = JSON.stringify(JSON.parse(file(gpt2)), null, 2).replaceAll("\n", "\r\n");
  expect(await readSaved(`\ufeff${text}`)).toEqual(gpt2);
});

test.each([
  ["", "not valid JSON"],
  [file(gpt2).slice(0, 5000), "cut short"],
  ["null", "not a trace"],
  ['{"cells": []}', "not a trace"],
  [file(gpt2, 2), "version 2, and this viewer reads up to 1. Upgrade"],
  ['{"format": "explorer", "version": 1}', "no view"],
  [file(view({ key: "", nodes: [{ ...node("a"), label: 7 }] })), "view.levels[0].nodes[0].label"],
  [file(view({ key: "", nodes: [node("a"), node("a")] })), '"a" occurs twice'],
  [file(view({ key: "", nodes: [], edges: [{ source: "a", target: null, tensor: 0, label: "" }] })), "not there"],
  [file(view({ key: "a", nodes: [node("b")] }, { key: "b", nodes: [node("a")] })), "levels of the top"],
  [file(view({ key: "", nodes: Array.from({ length: 2001 }, (_, id) => node(`${id}`)) })), "over 2000 children"],
  [file({ ...view(), tables: [["ops", { columns: ["a"], rows: [[]], keys: [], total: 1 }]] }), 'table "ops"'],
])("file %# is refused with its cause", async (text, cause) => {
  await expect(readSaved(text)).rejects.toThrow(cause);
});

test("packed data that is cut short, or that unpacks to too much, is refused", { timeout: 60_000 }, async () => {
  await expect(unpack(packed("gpt2").slice(0, 4000))).rejects.toThrow("damaged");
  await expect(unpack("<html>")).rejects.toThrow("damaged");
  const large = gzipSync(Buffer.alloc(513 * 1024 ** 2, " "), { level: 1 });
  await expect(unpack(large.toString("base64"))).rejects.toThrow("larger than 512 MiB");
});

test("a file with any one part replaced is either refused or drawn", { timeout: 60_000 }, async () => {
  const kept = ["", ...(gpt2.overview.open ?? [])];
  const small = { overview: gpt2.overview, levels: gpt2.levels.filter(({ key }) => kept.includes(key)) };
  const outcomes = new Set<string>();
  for (let seed = 0; seed < 150; seed++) {
    const [roll, copy] = [dice(seed), structuredClone(small)];
    let part: Record<string, unknown> = copy;
    let name = "levels";
    while (typeof part[name] === "object" && Object.keys(part[name] ?? {}).length > 0 && roll(8)) {
      part = part[name] as Record<string, unknown>;
      name = Object.keys(part)[roll(Object.keys(part).length)] as string;
    }
    part[name] = [null, undefined, -1, 1e300, "", "model", [], {}, true][roll(9)];
    const outcome = await readSaved(file(copy))
      .then(laidOut)
      .catch((error) => error);
    if (outcome instanceof Error) expect(outcome, `seed ${seed}`).toBeInstanceOf(Refusal);
    outcomes.add(outcome instanceof Error ? "refused" : "drawn");
  }
  expect(outcomes.size).toBe(2);
});
