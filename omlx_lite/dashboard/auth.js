import { getApiKey, setApiKey } from "./api.js";
import { getElement } from "./dom.js";

const [form, input] = [getElement("auth-form"), getElement("api-key")];

export const isLocked = () => !form.hidden;

export function setLocked(shouldLock) {
  const isKeyInvalid = shouldLock && getApiKey() !== "";
  form.hidden = !shouldLock;
  input.ariaInvalid = String(isKeyInvalid);
  getElement("auth-error").hidden = !isKeyInvalid;
  if (!shouldLock) return;
  input.focus();
  input.select();
}

export function bindAuthForm(onSubmit) {
  form.onsubmit = (event) => {
    event.preventDefault();
    setApiKey(input.value);
    getElement("auth-error").hidden = true;
    onSubmit();
  };
}
