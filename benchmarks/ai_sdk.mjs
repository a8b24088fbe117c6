// `ai_sdk.mjs generateText|streamText URL PROMPT...`: run a tool loop with the Vercel AI SDK.
// The provider keeps its defaults, so it uses the Responses API and sends `item_reference`.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(new URL("../.tools/agents/", import.meta.url));
const ai = require("ai");
const { createOpenAI } = require("@ai-sdk/openai");
const { z } = require("zod");

const [functionName, baseURL, ...prompts] = process.argv.slice(2);
const model = createOpenAI({ baseURL, apiKey: "unused" })("qwen3.8-27b");
const instructions = readFileSync("system_prompt.txt", "utf8");
const tools = {
  read_file: ai.tool({
    description: "Read a text file.",
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => readFileSync(path, "utf8"),
  }),
};

const messages = [];
for (const prompt of prompts) {
  messages.push({ role: "user", content: prompt });
  // Without `stopWhen`, the SDK returns after the first tool call.
  const options = { model, instructions, tools, messages, stopWhen: ai.stepCountIs(10) };
  const result = await ai[functionName](options);
  console.log(await result.text);
  messages.push(...(await result.responseMessages));
}
