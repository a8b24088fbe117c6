import { describeError } from "./api.js";
import { getElement, patchChildren } from "./dom.js";

// The result of the last poll. It clears when a poll succeeds.
export function showPollError(error) {
  getElement("poll-error").hidden = !error;
  patchChildren(getElement("poll-error"), [error && describeError(error)]);
}

// A failed user action. It stays until the user dismisses it.
export function showActionError(error) {
  getElement("action-error").hidden = false;
  getElement("action-error-text").textContent = describeError(error);
}

getElement("dismiss-error").onclick = () => {
  getElement("action-error").hidden = true;
};
