// The message form: its text, its attached images, and Send and Stop.
import { bindAction, createElement, getElement } from "./dom.js";
import { createThumbnail, readImage } from "./images.js";
import { showActionError } from "./notices.js";

const [form, textArea, imageInput] = ["message-form", "message", "image-input"].map(getElement);
const attachedImages = new Set();
let attachmentQueue = Promise.resolve(); // preserves the order of images, and delays Send until they are read

export const focusComposer = () => textArea.focus();

export function setStreaming(isStreaming) {
  const hadFocus = [getElement("send"), getElement("stop")].includes(document.activeElement);
  getElement("send").hidden = isStreaming;
  getElement("stop").hidden = !isStreaming;
  if (hadFocus) focusComposer();
}

// `checkImageSupport` throws if the selected model does not take images.
export function bindComposer({ onSend, onStop, checkImageSupport }) {
  function attachFiles(event, files) {
    if (files.length) event.preventDefault();
    for (const file of files) {
      attachmentQueue = attachmentQueue.then(checkImageSupport).then(() => attachFile(file)).catch(showActionError);
    }
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    await attachmentQueue;
    const message = { text: textArea.value, images: [...attachedImages] };
    if (getElement("send").hidden || !(message.text.trim() || message.images.length)) return;
    textArea.value = "";
    attachedImages.clear();
    getElement("attachments").replaceChildren();
    await onSend(message);
  };
  textArea.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  textArea.onpaste = (event) => {
    // An office suite copies a selection as RTF, plain text and a picture of it. Only the text is pasted.
    if (!event.clipboardData.types.includes("text/rtf")) attachFiles(event, event.clipboardData.files);
  };
  imageInput.onchange = (event) => {
    attachFiles(event, [...imageInput.files]);
    imageInput.value = ""; // so that choosing the same file again fires `change`
  };
  getElement("chat-view").ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  getElement("chat-view").ondrop = (event) => attachFiles(event, event.dataTransfer.files);
  bindAction(getElement("attach"), () => {
    checkImageSupport();
    imageInput.click();
  });
  bindAction(getElement("stop"), onStop);
}

async function attachFile(file) {
  const image = await readImage(file);
  const removeButton = Object.assign(createElement("button", "×"), { type: "button", ariaLabel: `Remove ${image.name}` });
  const element = createElement("div.attachment", createThumbnail(image), removeButton);
  bindAction(removeButton, () => {
    attachedImages.delete(image);
    element.remove();
    focusComposer();
  });
  attachedImages.add(image);
  getElement("attachments").append(element);
  focusComposer();
}
