// What build.mjs lets a module import besides code.

/** A script, bundled by itself, as text: the source of a worker. */
declare module "*?inline" {
  const source: string;
  export default source;
}

/** A style sheet, with its `@import`s resolved, as text. */
declare module "*.css" {
  const source: string;
  export default source;
}
