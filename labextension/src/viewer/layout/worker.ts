// Runs Graphviz off the page's thread. Each message is DOT, and each answer comes in the same order.

import { Graphviz } from "@hpcc-js/wasm-graphviz";

const loading = Graphviz.load();

self.onmessage = async ({ data }: MessageEvent<string>) => {
  try {
    self.postMessage({ plain: (await loading).layout(data, "plain", "dot") });
  } catch (error) {
    self.postMessage({ error: String(error) });
  }
};
