import { fetchJson } from "./api.js";
import { createElement, patchChildren } from "./dom.js";

const MIN_INTERVAL_MS = 100;
const MAX_INTERVAL_MS = 1000;
const IDLE_RATIO = 4; // a long reply is rendered less often, because rendering competes with decoding

// Returns a function that renders its argument into `element`, with at most one request in flight.
export function createMarkdownRenderer(element) {
  let [latestText, renderedText, isRendering] = ["", "", false];
  return async function renderMarkdown(text) {
    latestText = text;
    if (isRendering) return;
    isRendering = true;
    if (text && !renderedText) patchChildren(element, createPlainNodes(text));
    while (renderedText !== latestText) {
      const startTime = performance.now();
      renderedText = latestText;
      patchChildren(element, await fetchNodes(renderedText).catch(() => createPlainNodes(latestText)));
      const intervalMs = Math.max(MIN_INTERVAL_MS, IDLE_RATIO * (performance.now() - startTime));
      await new Promise((resolve) => setTimeout(resolve, Math.min(intervalMs, MAX_INTERVAL_MS)));
    }
    isRendering = false;
  };
}

const createPlainNodes = (text) => [createElement("p.text", text)];

// The dashboard parses HTML only here. The server escapes raw HTML and renders no images.
async function fetchNodes(text) {
  const template = createElement("template");
  template.innerHTML = (await fetchJson("api/markdown", { method: "POST", body: { text } })).html;
  for (const link of template.content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  return [...template.content.children];
}
