import { HttpError } from "./api.js";
import { bindAuthForm, isLocked, setLocked } from "./auth.js";
import { renderChat } from "./chat.js";
import { getElement } from "./dom.js";
import { renderModels } from "./models.js";
import { showActionError, showPollError } from "./notices.js";
import { renderOverview } from "./overview.js";
import { renderReasoning } from "./reasoning.js";
import { renderRequests } from "./requests.js";

const POLL_INTERVAL_MS = 1000;
const VIEWS = {
  overview: renderOverview,
  chat: renderChat,
  models: renderModels,
  requests: renderRequests,
  reasoning: renderReasoning,
};

const getCurrentView = () => Object.keys(VIEWS).find((name) => location.hash === `#${name}`) ?? "overview";

function showCurrentView() {
  const currentView = getCurrentView();
  document.body.dataset.view = currentView;
  for (const name in VIEWS) getElement(`${name}-view`).hidden = isLocked() || name !== currentView;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${currentView}` ? "page" : null;
}

async function refreshView() {
  const error = await VIEWS[getCurrentView()]().then(() => null, (reason) => reason);
  const isUnauthorized = error?.status === 401;
  if (isUnauthorized || !error) setLocked(isUnauthorized);
  showPollError(isUnauthorized ? null : error);
  showCurrentView();
}

async function pollServer() {
  if (!document.hidden && !isLocked()) await refreshView();
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

bindAuthForm(refreshView);
addEventListener("hashchange", () => {
  showCurrentView(); // before the request, so that navigation works while the server is not responding
  refreshView();
});
addEventListener("unhandledrejection", (event) => {
  showActionError(event.reason);
  if (event.reason instanceof HttpError) event.preventDefault(); // the console already has the failed request
});
pollServer();
