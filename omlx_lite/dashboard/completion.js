// A turn is a user message and its reply, as plain data that IndexedDB can store.
import { describeError, readEvents, sendRequest } from "./api.js";
import { encodeDataUrl } from "./images.js";

// `finish` is null while the reply streams. Then it is the server's finish_reason, "cancelled" or "error".
export const createTurn = ({ text, images }) => ({ text, images, reasoning: "", content: "", finish: null });

// A turn without an answer is not sent again, because its assistant message would be empty.
export const isInHistory = (turn) => turn.finish !== "error" && turn.content.trim() !== "";

// Mutates `turn`, and calls `onUpdate` after each chunk. A failure is recorded in `turn`, not thrown.
export async function streamReply(turn, { history, settings, signal, onUpdate }) {
  const startTime = performance.now();
  let finishReason = null;
  try {
    const body = await createRequestBody(turn, history, settings);
    const response = await sendRequest("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of readEvents(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      applyChunk(turn, chunk, (performance.now() - startTime) / 1000);
      finishReason ??= chunk.choices[0]?.finish_reason;
      onUpdate();
    }
    if (!finishReason) throw new Error("The stream ended before the reply was complete.");
    turn.finish = finishReason;
  } catch (error) {
    Object.assign(turn, signal.aborted ? { finish: "cancelled" } : { finish: "error", error: describeError(error) });
  }
}

function applyChunk(turn, { id, choices, usage, timings, cache_report: cacheReport }, elapsedSeconds) {
  const { reasoning_content: reasoning, content } = choices[0]?.delta ?? {};
  turn.responseId = id;
  turn.reasoning += reasoning ?? "";
  turn.content += content ?? "";
  if (reasoning || content) turn.ttftSeconds ??= elapsedSeconds;
  if (timings) turn.tokensPerSecond = timings.predicted_per_second;
  if (!usage) return;
  turn.record = {
    ...cacheReport,
    first_token: turn.ttftSeconds,
    prompt_tokens: usage.prompt_tokens,
    cached_tokens: usage.prompt_tokens_details.cached_tokens,
    output_tokens: usage.completion_tokens,
  };
}

async function createRequestBody(turn, history, { model, systemPrompt, isThinking }) {
  const messages = systemPrompt.trim() ? [{ role: "system", content: systemPrompt }] : [];
  for (const previous of history.filter(isInHistory)) {
    messages.push(await createUserMessage(previous), { role: "assistant", content: previous.content });
  }
  messages.push(await createUserMessage(turn));
  return { model, messages, enable_thinking: isThinking, stream: true, stream_options: { include_usage: true } };
}

async function createUserMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const urls = await Promise.all(images.map(encodeDataUrl));
  const imageParts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text.trim() ? [...imageParts, { type: "text", text }] : imageParts };
}
