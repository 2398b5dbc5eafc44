// Builds explorer/static/ (what the kernel sends, and what HTML files embed) and dist/ (the JupyterLab extension).
// Name some of the targets to build only those: `node build.mjs viewer page`.

import { execFileSync } from "node:child_process";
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
const bundle = (entry, outfile, options) =>
  esbuild.build({ ...common, entryPoints: [entry], outfile, format: "esm", plugins: [asText], ...options });

const targets = {
  viewer: () => bundle("src/viewer/index", "../explorer/static/viewer.js"),
  page: () => bundle("src/page/index", "../explorer/static/page.js", { format: "iife" }),
  loader: () => bundle("src/widget/loader", "../explorer/static/loader.js"),
};

const asked = process.argv.slice(2);
for (const name of asked.length > 0 ? asked : Object.keys(targets)) await targets[name]();
