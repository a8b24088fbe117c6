import { fetchJson } from "./api.js";
import { followContent } from "./autoscroll.js";
import { createTurn, streamReply } from "./completion.js";
import { bindComposer, focusComposer, setStreaming } from "./composer.js";
import { bindAction, getElement, updateOptions } from "./dom.js";
import { showActionError } from "./notices.js";
import { loadValue, saveValue } from "./storage.js";
import { TurnView } from "./turn_view.js";

const scrollToEnd = followContent(getElement("transcript"), getElement("turns"));
let models = [];
let turns = [];
let activeRequest = null; // {view, model, abortController} while a reply streams
let restorePromise = null;

export async function renderChat() {
  if (activeRequest) return pollActiveRequest(activeRequest);
  models = (await fetchJson("v1/models")).data.filter(({ task }) => task === "generate");
  updateOptions("chat-model", models.map(({ id }) => [id, id]));
  // After the first successful request, because rendering the stored Markdown needs the API key.
  await (restorePromise ??= restoreChat().catch(showActionError));
  getElement("chat-controls").disabled = false; // an earlier edit would overwrite the stored chat
}

async function pollActiveRequest({ view, model }) {
  saveTurns().catch(() => {}); // a checkpoint of the partial reply; sendMessage reports storage errors
  view.renderProgress(await fetchJson("api/stats"), model);
}

async function restoreChat() {
  const [settings, storedTurns = []] = await Promise.all([loadValue("settings"), loadValue("turns")]);
  if (settings) applySettings(settings);
  for (const turn of storedTurns) appendTurn({ ...turn, finish: turn.finish ?? "cancelled" });
}

const saveTurns = () => saveValue("turns", turns);

const getSettings = () => ({
  model: getElement("chat-model").value,
  systemPrompt: getElement("system-prompt").value,
  isThinking: getElement("thinking").checked,
});

function applySettings({ model, systemPrompt, isThinking }) {
  if (models.some(({ id }) => id === model)) getElement("chat-model").value = model;
  getElement("system-prompt").value = getElement("system-preview").textContent = systemPrompt;
  getElement("thinking").checked = isThinking;
}

function appendTurn(turn) {
  const view = new TurnView(turn, () => retryTurn(turn, view));
  turns.push(turn);
  getElement("turns").append(view.element);
  return view;
}

async function sendMessage(message) {
  const [history, settings, abortController] = [[...turns], getSettings(), new AbortController()];
  const turn = createTurn(message);
  const view = appendTurn(turn);
  activeRequest = { view, model: settings.model, abortController };
  setStreaming(true);
  scrollToEnd();
  saveTurns().catch(showActionError);
  await streamReply(turn, { history, settings, signal: abortController.signal, onUpdate: () => view.renderReply() });
  view.renderReply();
  activeRequest = null;
  setStreaming(false);
  await saveTurns();
}

// The message moves to the end, so that the transcript shows the order that the model sees.
function retryTurn(turn, view) {
  if (activeRequest) throw new Error("Stop the current reply, or wait for it, before you retry.");
  turns = turns.filter((other) => other !== turn);
  view.element.remove();
  focusComposer();
  return sendMessage(turn);
}

const stopReply = () => activeRequest?.abortController.abort();

function startNewChat() {
  stopReply();
  turns = [];
  getElement("turns").replaceChildren();
  focusComposer();
  return saveTurns();
}

function checkImageSupport() {
  const model = models.find(({ id }) => id === getSettings().model);
  // Without a `max_model_len`, the server may not have the model's metadata yet.
  if (model?.max_model_len && !model.input_modalities.includes("image")) {
    throw new Error(`The model ${model.id} does not take images.`);
  }
}

bindComposer({ onSend: sendMessage, onStop: stopReply, checkImageSupport });
bindAction(getElement("new-chat"), startNewChat);
getElement("chat-settings").oninput = () => {
  getElement("system-preview").textContent = getSettings().systemPrompt;
  return saveValue("settings", getSettings());
};
getElement("chat-settings").onsubmit = (event) => event.preventDefault();
