import { fetchJson } from "./api.js";
import { createBar, createMetricCard, createMutedText, createProgressBar, createStateBadge } from "./components.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCount, formatDuration, formatPercent, formatSize } from "./format.js";
import { createRunningRow, renderRequests } from "./requests.js";

export async function renderOverview() {
  const [stats] = await Promise.all([fetchJson("api/stats"), renderRequests("latest", 4)]);
  const { memory, ram_cache: ramCache, disk_cache: diskCache } = stats;
  updateChildren("metrics", [
    createMetricCard("Hit rate", formatPercent(stats.hit_rate), "of prompt tokens"),
    createMetricCard("Tokens saved", formatCount(stats.cached_tokens), `over ${formatCount(stats.requests)} requests`),
    createMetricCard("Time saved", formatDuration(stats.seconds_saved), "estimated"),
    createMetricCard("Prefill", formatCount(stats.prefill_tokens_per_second), "tokens a second"),
    createMetricCard("Decoding", formatCount(stats.decode_tokens_per_second), "tokens a second"),
    createMetricCard("Drafts accepted", formatPercent(stats.acceptance_rate), `of ${formatCount(stats.draft_tokens)} tokens`),
  ]);
  updateChildren("budgets", [
    createBudgetBar("Memory", memory.budget, [
      ["other", memory.weights, `${formatSize(memory.weights)} weights`],
      ["generated", memory.live, `${formatSize(memory.live)} live`],
      ["cached", memory.cache, `${formatSize(memory.cache)} cache`],
    ]),
    createBudgetBar("RAM cache", ramCache.limit, [["cached", ramCache.bytes]]),
    createBudgetBar("Disk cache", diskCache.limit, [
      ["cached", diskCache.bytes, `${formatSize(diskCache.written)} written since the start`],
    ]),
  ]);
  updateChildren("model-states", stats.models.map(createModelRow));
  updateChildren("running", stats.running.map(createRunningRow), "Nothing is running.");
}

function createBudgetBar(label, limitBytes, segments) {
  const usedBytes = segments.reduce((sum, [, amount]) => sum + amount, 0);
  const usageText = limitBytes ? `${formatSize(usedBytes)} of ${formatSize(limitBytes)}` : "off";
  const header = createElement("div.row.space-between", label, createMutedText(usageText));
  return createElement("div", header, createBar(segments, limitBytes));
}

function createModelRow(model) {
  const name = createElement("span", model.name, model.default && createMutedText(" default"));
  const header = createElement("div.row.space-between", name, createStateBadge(model.state, model.bytes));
  return createElement("li", header, model.progress && createProgressBar(model.progress));
}
