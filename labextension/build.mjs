// Builds explorer/static/ (what the kernel sends, and what HTML files embed) and dist/ (the JupyterLab extension).
// Name some of the targets to build only those: `node build.mjs viewer page`.

import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import * as esbuild from "esbuild";

const here = import.meta.dirname;
const { resolve } = createRequire(import.meta.url);

/** Bundles workers and style sheets into strings, because the viewer must be one file that fetches nothing. */
const asText = {
  name: "as-text",
  setup(build) {
    build.onResolve({ filter: /\?inline$|\.css$/ }, async ({ path: name, resolveDir, kind, pluginData }) => {
      if (pluginData) return;
      const found = await build.resolve(name.replace(/\?inline$/, ""), { resolveDir, kind, pluginData: true });
      return { path: path.relative(here, found.path), errors: found.errors, namespace: "text" };
    });
    build.onLoad({ filter: /./, namespace: "text" }, async ({ path: entry }) => {
      const { outputFiles } = await esbuild.build({ ...common, entryPoints: [entry], format: "iife", write: false });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

const common = { absWorkingDir: here, bundle: true, minify: true, target: "es2022", charset: "utf8" };
const bundle = (options) => esbuild.build({ ...common, format: "esm", plugins: [asText], ...options });
const toStatic = (entry, name, options) =>
  bundle({ entryPoints: [`./src/${entry}`], outfile: `../explorer/static/${name}`, ...options });

/** esbuild makes plain modules, and Jupyter's builder turns them into what JupyterLab loads. */
async function extension() {
  rmSync(path.join(here, "lib"), { recursive: true, force: true });
  const entryPoints = ["src/lab/index.ts", "src/lab/files.ts"];
  const external = ["@jupyterlab/*", "@lumino/*"];
  await bundle({ entryPoints, outdir: "lib", splitting: true, external });
  const builder = resolve("@jupyter/builder/lib/build-labextension.js");
  const core = resolve("@jupyterlab/core-meta/core.package.json");
  execFileSync(process.execPath, [builder, "--core-package-file", core, here], { cwd: here, stdio: "pipe" });
}

/** Minifying drops the notices that the bundled libraries' licences require, so they go in a file beside the bundles. */
async function licences() {
  const options = { entryPoints: ["./src/widget/views", "./src/viewer/layout/worker"], outdir: "lib" };
  const { metafile } = await bundle({ ...options, metafile: true, write: false });
  const folders = Object.keys(metafile.inputs).flatMap((file) => file.match(/^node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []);
  const notices = [...new Set(folders)].sort().map((folder) => {
    const file = readdirSync(path.join(here, folder)).find((name) => /^licen[cs]e/i.test(name));
    return `# ${folder.replace("node_modules/", "")}\n\n${readFileSync(path.join(here, folder, file), "utf8")}`;
  });
  const graphviz =
    "# Graphviz, inside @hpcc-js/wasm-graphviz\n\nEclipse Public License: https://graphviz.org/license/\n";
  writeFileSync(path.join(here, "../explorer/static/THIRD_PARTY.txt"), [...notices, graphviz].join("\n"));
}

const targets = {
  viewer: () => toStatic("widget/views", "viewer.js"),
  page: () => toStatic("page/index", "page.js", { format: "iife" }),
  loader: () => toStatic("widget/loader", "loader.js"),
  licences,
  extension,
};

const asked = process.argv.slice(2);
for (const name of asked.length > 0 ? asked : Object.keys(targets)) await targets[name]();
