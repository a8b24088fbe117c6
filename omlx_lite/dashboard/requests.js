import { fetchJson } from "./api.js";
import { countComputedTokens, createMutedText, createTokenBar, formatTurnSummary } from "./components.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCount, formatDateTime, formatDuration } from "./format.js";

const FINISH_BADGES = { cancelled: "span.badge", length: "span.badge", error: "span.badge.danger", refused: "span.badge.danger" };

export async function renderRequests(id = "request-list", maxRows = Infinity) {
  const records = (await fetchJson("api/requests")).requests.slice(0, maxRows);
  const tokenCounts = records.filter(hasTokenBar).map((record) => record.prompt_tokens + record.output_tokens);
  const maxTokens = Math.max(...tokenCounts);
  updateChildren(id, records.map((record) => createFinishedRow(record, maxTokens)), "No requests yet. Try the Chat view.");
}

export function createRunningRow(record) {
  const header = createRequestHeader(record, describeProgress(record));
  return createElement("li", header, !isQueued(record) && createTokenBar(record));
}

export function describeProgress(record) {
  if (record.output_tokens) return "decoding";
  if (isQueued(record)) return "waiting";
  return `prefilling, ${formatCount((100 * countComputedTokens(record)) / record.prompt_tokens)}%`;
}

const isQueued = (record) => record.started === null;
const hasTokenBar = (record) => record.finish !== "refused" && record.prompt_tokens > 0;

function createFinishedRow(record, maxTokens) {
  const { finish, error, status } = record;
  const badge = FINISH_BADGES[finish] && createElement(FINISH_BADGES[finish], finish);
  const summary = formatTurnSummary(record) || `ended after ${formatDuration(record.ended)}`;
  return createElement("li",
    createRequestHeader(record, summary, badge),
    hasTokenBar(record) && createTokenBar(record, maxTokens),
    error && createElement("p.notice.error", `${status}: ${error}`),
  );
}

function createRequestHeader(record, statusText, finishBadge) {
  const labels = createElement("span.row", createMutedText(formatDateTime(record.time * 1000)), record.model,
    createElement("span.badge", record.protocol), finishBadge);
  return createElement("div.row.space-between", labels, createMutedText(statusText));
}
