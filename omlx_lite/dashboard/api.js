const READ_TIMEOUT_MS = 5_000;
const WRITE_TIMEOUT_MS = 30_000; // an unload or a deletion waits for the current engine step

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const getApiKey = () => sessionStorage.getItem("key") ?? "";
export const setApiKey = (apiKey) => sessionStorage.setItem("key", apiKey);

// A `signal` replaces the timeout, because a stream has no maximum duration.
export async function sendRequest(path, { method = "GET", body, signal } = {}) {
  signal ??= AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS);
  // Header values are byte strings, and the server compares them with the key's UTF-8 encoding.
  const encodedKey = String.fromCharCode(...new TextEncoder().encode(getApiKey()));
  const headers = { "content-type": "application/json", "x-api-key": encodedKey };
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null); // a reverse proxy's error page is not JSON
  throw new HttpError(response.status, errorBody?.error?.message ?? `The request failed with status ${response.status}.`);
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partialLine = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

export function describeError(error) {
  if (error.name === "TimeoutError") return "The server is not responding.";
  return error instanceof TypeError ? "The server is unreachable." : error.message;
}
