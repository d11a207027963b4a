// The Vercel AI SDK, through each of its providers that can reach the gateway.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenResponses } from "@ai-sdk/open-responses";
import { openai } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { MODEL, QUESTION, CALLS_TOOLS, OPENAI_BASE_URL: baseURL, OPENAI_API_KEY: apiKey } = process.env;
const answers = [], lookedUp = [];
const lookUp = tool({
  inputSchema: z.object({ owner: z.string() }),
  execute: async ({ owner }) => (lookedUp.push(owner), "Paris"),
});
const onError = ({ error }) => { throw error; };
const models = [
  openai(MODEL),
  openai.chat(MODEL),
  createAnthropic({ baseURL, apiKey })(MODEL),
  createOpenAICompatible({ name: "local", baseURL, apiKey, supportsStructuredOutputs: true })(MODEL),
  createOpenResponses({ name: "local", url: `${baseURL}/responses`, apiKey })(MODEL),
];
for (const model of models) {
  const asked = { model, prompt: QUESTION, temperature: 0, maxOutputTokens: 48, maxRetries: 0 };
  answers.push(await streamText({ ...asked, onError }).text);
  const output = Output.object({ schema: z.object({ city: z.string().describe("The capital's name") }) });
  answers.push((await generateText({ ...asked, output })).output.city);
  if (CALLS_TOOLS) {
    answers.push(await streamText({ ...asked, onError, tools: { look_up: lookUp }, stopWhen: stepCountIs(3) }).text);
  }
}
const completion = { model: openai.completion(MODEL), prompt: QUESTION, temperature: 0, maxOutputTokens: 12 };
answers.push((await generateText(completion)).text, await streamText({ ...completion, onError }).text);
console.log(JSON.stringify({ answers, looked_up: lookedUp }));
