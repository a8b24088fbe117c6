import { createElement } from "./dom.js";
import { formatCount, formatDuration, formatSize, joinDetails } from "./format.js";

export const createMutedText = (text) => createElement("span.muted", text);

export const createMetricCard = (label, value, caption) =>
  createElement("div.card.metric", createMutedText(label), createElement("strong", value), createMutedText(caption));

// Each segment is [className, amount, label].
export function createBar(segments, total) {
  const segmentElements = segments.filter(([, amount]) => amount > 0).map(([className, amount]) => {
    const element = createElement(`i.${className}`);
    element.style.width = `${(100 * amount) / total}%`;
    return element;
  });
  const labels = segments
    .filter(([, , label]) => label)
    .map(([className, , label]) => createElement(`span.${className}`, label));
  const bar = createElement("div.bar", ...segmentElements);
  return createElement("div", bar, createElement("div.legend.muted", ...labels));
}

export function createProgressBar({ done_bytes: doneBytes, total_bytes: totalBytes }) {
  const label = totalBytes ? `${formatSize(doneBytes)} of ${formatSize(totalBytes)}` : formatSize(doneBytes);
  return createBar([["generated", totalBytes && doneBytes, label]], totalBytes);
}

export function createStateBadge(state, loadedBytes) {
  if (state === "loaded") return createElement("span.badge.active", `loaded, ${formatSize(loadedBytes)}`);
  return state === "unloaded" ? createElement("span.badge", "not loaded") : createElement("span.badge.busy", state);
}

// `record` has the fields of a row of /api/requests.
export function createTokenBar(record, totalTokens = record.prompt_tokens + record.output_tokens) {
  const { prompt_tokens: promptTokens, cached_tokens: cachedTokens, output_tokens: outputTokens, tier, miss } = record;
  const prefilledTokens = countComputedTokens(record) - cachedTokens;
  const uncachedTokens = promptTokens - cachedTokens;
  const prefillTotal = prefilledTokens < uncachedTokens ? ` of ${formatCount(uncachedTokens)}` : "";
  const segments = [
    ["cached", cachedTokens, `${formatCount(cachedTokens)} cached${tier === "disk" ? " on disk" : ""}`],
    ["prefilled", prefilledTokens, `${formatCount(prefilledTokens)}${prefillTotal} prefilled`],
    ["generated", outputTokens, outputTokens && `${formatCount(outputTokens)} generated`],
  ];
  const missText = miss && `Lost ${formatCount(miss.lost_tokens)} tokens at the ${miss.description}: ${miss.cause}`;
  return createElement("div", createBar(segments, totalTokens), missText && createElement("p.notice", missText));
}

// Counts the prompt tokens that were cached or prefilled.
export function countComputedTokens(record) {
  if (record.output_tokens) return record.prompt_tokens;
  return Math.min(Math.max(record.computed_tokens ?? 0, record.cached_tokens), record.prompt_tokens);
}

export function formatTurnSummary(record, tokensPerSecond) {
  const { first_token: ttftSeconds, stored, replayed } = record;
  return joinDetails(
    ttftSeconds && `first token in ${formatDuration(ttftSeconds)}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens a second`,
    record.output_tokens && `stored ${stored}`, // `stored` describes a prompt that was prefilled to its end
    replayed && `${replayed} ${replayed === 1 ? "turn" : "turns"} replayed`,
  );
}
