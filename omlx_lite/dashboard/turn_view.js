import { isInHistory } from "./completion.js";
import { createProgressBar, createTokenBar, formatTurnSummary } from "./components.js";
import { bindAction, createElement, patchChildren } from "./dom.js";
import { createThumbnail } from "./images.js";
import { createMarkdownRenderer } from "./markdown.js";
import { describeProgress } from "./requests.js";

const FINISH_TEXTS = { cancelled: "Stopped.", length: "The reply reached the length limit." };

export class TurnView {
  #turn;
  #onRetry;
  #hasAnswer = false;
  #reasoning = createElement("p.text.reasoning");
  #thinking = createElement("details", createElement("summary.muted", "Thinking"), this.#reasoning);
  #content = createElement("div.content.markdown");
  #footer = createElement("div");
  #renderMarkdown = createMarkdownRenderer(this.#content);

  constructor(turn, onRetry) {
    [this.#turn, this.#onRetry] = [turn, onRetry];
    const images = createElement("div.images", ...turn.images.map(createThumbnail));
    const userMessage = createElement("div.user", images, createElement("p.text", turn.text));
    this.element = createElement("article.turn", userMessage, this.#thinking, this.#content, this.#footer);
    this.#thinking.open = !turn.finish;
    this.renderReply();
  }

  renderReply() {
    const turn = this.#turn;
    const newReasoning = turn.reasoning.slice(this.#reasoning.textContent.length);
    if (newReasoning) this.#reasoning.append(newReasoning);
    this.#thinking.hidden = !turn.reasoning;
    if (turn.content && !this.#hasAnswer) [this.#hasAnswer, this.#thinking.open] = [true, false];
    this.#renderMarkdown(turn.content);
    if (turn.finish) this.#renderOutcome();
    else if (!this.#isWaiting()) this.#footer.replaceChildren();
    else if (!this.#footer.firstChild) this.#renderWaiting("waiting");
  }

  // Shows what precedes the first token. `stats` is the body of /api/stats.
  renderProgress(stats, modelName) {
    if (!this.#isWaiting()) return;
    const model = stats.models.find(({ name }) => name === modelName);
    const record = stats.running.find(({ id }) => this.#turn.responseId?.endsWith(id));
    if (["downloading", "loading"].includes(model?.state)) this.#renderWaiting(`${model.state} ${modelName}`, model.progress);
    else this.#renderWaiting(record ? describeProgress(record) : "waiting");
  }

  #isWaiting() {
    return !(this.#turn.finish || this.#turn.reasoning || this.#turn.content);
  }

  #renderWaiting(text, progress) {
    const label = createElement("div.waiting.muted", `${text[0].toUpperCase()}${text.slice(1)}…`);
    patchChildren(this.#footer, [label, progress && createProgressBar(progress)]);
  }

  #renderOutcome() {
    const { finish, error, record, tokensPerSecond } = this.#turn;
    const isExcluded = !isInHistory(this.#turn);
    const cause = error ?? FINISH_TEXTS[finish] ?? (isExcluded && "The model gave no answer.");
    const text = createElement("span", cause, isExcluded && " This message is left out of later turns.");
    const retryButton = isExcluded && bindAction(createElement("button", "Retry"), this.#onRetry);
    this.element.classList.toggle("excluded", isExcluded);
    this.#footer.replaceChildren(createElement("div",
      cause && createElement(error ? "p.outcome.notice.error" : "p.outcome.notice", text, retryButton),
      record && createTokenBar(record),
      record && createElement("div.muted", formatTurnSummary(record, tokensPerSecond)),
    ));
  }
}
