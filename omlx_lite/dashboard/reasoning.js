import { fetchJson, sendRequest } from "./api.js";
import { createMetricCard, createMutedText } from "./components.js";
import { bindAction, createElement, getElement, setEnabled, updateChildren, updateOptions, updateRows } from "./dom.js";
import { formatCount, formatDateTime, formatPercent, formatSize } from "./format.js";

const ROUTE = "api/cache/reasoning";
const PAGE_SIZE = 20;
const CLEAR_QUESTION = "Delete all stored turns and all stored Responses, for all models? "
  + "Clients can no longer continue from a previous_response_id.";
const emptyRow = createElement("li.muted", "No stored turns.");
let offset = 0;
let rowsByKey = new Map(); // rows are reused, so that a refresh preserves their expansion and focus

export async function renderReasoning() {
  const model = getElement("entry-model").value;
  const query = new URLSearchParams({ limit: PAGE_SIZE, offset, ...(model && { model }) });
  const { stats, entries, total } = await fetchJson(`${ROUTE}?${query}`);
  if (offset && !entries.length) return changePage(-1);
  updateChildren("replay-metrics", [
    createMetricCard("Replay rate", formatPercent(stats.reasoningReplayRate), "of requests used one"),
    createMetricCard("Replays", formatCount(stats.reasoningReplays), "turns restored"),
    createMetricCard("Tokens restored", formatCount(stats.tokensRestored), "of reasoning"),
    createMetricCard("Misses", formatCount(stats.misses), "turns not stored"),
    createMetricCard("Entries", formatCount(stats.entries), formatSize(stats.sizeBytes)),
  ]);
  const models = Object.entries(stats.byModel);
  updateChildren("replay-models", models.map(([name, modelStats]) => {
    const { reasoningReplayRate, reasoningReplays, misses, entries: entryCount, sizeBytes } = modelStats;
    const cells = [name || "(posted)", formatPercent(reasoningReplayRate), formatCount(reasoningReplays),
      formatCount(misses), formatCount(entryCount), formatSize(sizeBytes)];
    return createElement("tr", ...cells.map((cell) => createElement("td", cell)));
  }));
  updateOptions("entry-model", [["", "All models"], ...models.filter(([name]) => name).map(([name]) => [name, name])]);
  renderEntries(entries);
  const rangeText = `${offset + 1} to ${offset + entries.length} of ${formatCount(total)}`;
  getElement("page-range").textContent = total ? rangeText : "";
  setEnabled(getElement("previous-page"), offset > 0);
  setEnabled(getElement("next-page"), offset + PAGE_SIZE < total);
}

function renderEntries(entries) {
  const keys = entries.map((entry) => entry.toolCallId + entry.createdAt);
  rowsByKey = new Map(keys.map((key, index) => [key, rowsByKey.get(key) ?? createEntryRow(entries[index])]));
  updateRows(getElement("entries"), keys.length ? [...rowsByKey.values()] : [emptyRow]);
}

function createEntryRow(entry) {
  const reasoning = typeof entry.reasoning === "string" ? entry.reasoning : JSON.stringify(entry.reasoning);
  const toolCalls = entry.calls.map((call) => `${call.name}(${JSON.stringify(call.arguments)})`);
  const output = [entry.answer, ...toolCalls].filter(Boolean).join("\n");
  const metadata = `${entry.model} · ${formatCount(entry.tokens)} tokens · ${entry.toolCallId}`;
  const deleteButton = bindAction(createElement("button.danger", "Delete"), () => deleteEntry(entry, row));
  const row = createElement("li", createElement("details",
    createElement("summary", createMutedText(`${formatDateTime(entry.createdAt)} `), (output || reasoning).slice(0, 200)),
    reasoning && createElement("p.text.reasoning", reasoning),
    createElement("p.text", output),
    createElement("div.row.space-between", createMutedText(metadata), deleteButton),
  ));
  return row;
}

async function deleteEntry(entry, row) {
  const adjacentRow = row.nextElementSibling ?? row.previousElementSibling;
  await sendRequest(`${ROUTE}/${encodeURIComponent(entry.toolCallId)}`, { method: "DELETE" }).catch((error) => {
    if (error.status !== 404) throw error; // 404: the entry expired, or another client deleted it
  });
  (adjacentRow?.querySelector("summary") ?? getElement("entries-title")).focus();
  await renderReasoning();
}

async function clearEntries() {
  if (!confirm(CLEAR_QUESTION)) return;
  await sendRequest(ROUTE, { method: "DELETE" });
  await renderReasoning();
}

function changePage(pageDelta) {
  offset = Math.max(0, offset + pageDelta * PAGE_SIZE);
  return renderReasoning();
}

bindAction(getElement("clear"), clearEntries);
getElement("previous-page").onclick = ({ target }) => target.ariaDisabled || changePage(-1);
getElement("next-page").onclick = ({ target }) => target.ariaDisabled || changePage(1);
getElement("entry-model").onchange = () => changePage(-Infinity);
