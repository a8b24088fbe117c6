import { fetchJson, sendRequest } from "./api.js";
import { createMutedText, createProgressBar, createStateBadge } from "./components.js";
import { bindAction, createElement, getElement, patchChildren, setEnabled, updateRows } from "./dom.js";
import { formatCount, formatSize, joinDetails } from "./format.js";

const ACTION_LABELS = { pull: "Pull", load: "Load", unload: "Unload" };
let rowsByName = new Map(); // rows are reused, so that a button keeps the focus while its model changes state

export async function renderModels() {
  const { models } = await fetchJson("api/models");
  rowsByName = new Map(models.map(({ name }) => [name, rowsByName.get(name) ?? createRow(name)]));
  for (const model of models) updateRow(rowsByName.get(model.name), model);
  updateRows(getElement("model-list"), [...rowsByName.values()]);
}

function createRow(name) {
  const button = bindAction(createElement("button"), async () => {
    await sendRequest(`api/models/${button.value}`, { method: "POST", body: { model: name } });
    await renderModels();
  });
  return createElement("li", createElement("div"), button, createElement("div"));
}

function updateRow(row, model) {
  const [details, button, status] = row.children;
  const isBusy = ["downloading", "loading"].includes(model.state);
  patchChildren(details, [
    createElement("div.row", createElement("strong", model.name), ...createBadges(model)),
    createElement("div.muted", model.source),
    createElement("div.muted", joinDetails(model.size_bytes && formatSize(model.size_bytes), describeFit(model))),
  ]);
  patchChildren(status, [
    model.progress && createProgressBar(model.progress),
    model.error && createElement("p.notice.error", model.error),
  ]);
  button.value = chooseAction(model);
  button.ariaLabel = `${ACTION_LABELS[button.value]} ${model.name}`;
  patchChildren(button, [ACTION_LABELS[button.value]]);
  setEnabled(button, !isBusy && (model.state === "loaded" || model.max_model_len !== 0));
}

function chooseAction({ state, downloaded }) {
  if (state === "loaded") return "unload";
  return downloaded && state !== "downloading" ? "load" : "pull";
}

function createBadges(model) {
  const isAbsent = model.state === "unloaded" && !model.downloaded;
  return [
    model.default && createMutedText("default"),
    isAbsent ? createElement("span.badge", "not downloaded") : createStateBadge(model.state, model.loaded_bytes),
    model.task !== "generate" && createElement("span.badge", model.task),
    model.images && createElement("span.badge", "images"),
    model.max_model_len === 0 && createElement("span.badge.danger", "does not fit"),
  ];
}

function describeFit({ max_model_len: maxModelLen }) {
  if (maxModelLen === 0) return "needs more memory than --memory allows";
  return maxModelLen && `${formatCount(maxModelLen)} tokens of context fit`;
}
