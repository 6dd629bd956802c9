// OpenAI's Node client against SmolLM2. scripts/test-clients starts the server and runs this.

import assert from "node:assert/strict";
import test from "node:test";
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const model = (await client.models.list()).data[0].id;
const messages = [{ role: "user", content: "What is the capital of France?" }];
const chat = (fields) => ({ model, messages, temperature: 0, max_completion_tokens: 100, ...fields });

const schema = {
  type: "object",
  properties: { city: { enum: ["Paris", "Zürich"] }, days: { type: "integer", minimum: 1, maximum: 7 } },
  required: ["city", "days"],
  additionalProperties: false,
};

function assertFitsSchema({ city, days }) {
  assert.ok(["Paris", "Zürich"].includes(city) && days >= 1 && days <= 7);
}

test("a stream joins to the plain reply", async () => {
  const request = chat({ max_completion_tokens: 16, n: 2 });
  const plain = await client.chat.completions.create(request);
  assert.match(plain.choices[1].message.content, /Paris/);
  const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
  const joined = await stream.finalChatCompletion();
  const summary = (reply) => [reply.usage.total_tokens, reply.choices.map((c) => [c.message.content, c.finish_reason])];
  assert.deepEqual(summary(joined), summary(plain));
});

test("a text completion streams up to its stop string", async () => {
  const request = { model, prompt: "1, 2, 3,", temperature: 0, stop: ", 6", stream: true };
  let text = "";
  for await (const chunk of await client.completions.create(request)) text += chunk.choices[0].text;
  assert.equal(text, " 4, 5");
});

test("an answer parses into its schema", async () => {
  const response_format = { type: "json_schema", json_schema: { name: "trip", strict: true, schema } };
  const reply = await client.chat.completions.parse(chat({ response_format }));
  assertFitsSchema(reply.choices[0].message.parsed);
});

test("a named tool is called alike in both forms", async () => {
  const request = chat({
    tools: [{ type: "function", function: { name: "weather", parameters: schema, strict: true } }],
    tool_choice: { type: "function", function: { name: "weather" } },
  });
  const [plain] = (await client.chat.completions.create(request)).choices[0].message.tool_calls;
  const [streamed] = (await client.chat.completions.stream(request).finalMessage()).tool_calls;
  assertFitsSchema(streamed.function.parsed_arguments);
  assert.deepEqual([streamed.function.name, streamed.function.arguments], ["weather", plain.function.arguments]);
});

test("errors throw their own classes", async () => {
  await assert.rejects(client.chat.completions.create(chat({ top_p: 2 })), { status: 400, param: "top_p" });
  const overlong = { model, prompt: "word ".repeat(3000), stream: true };
  await assert.rejects(client.completions.create(overlong), OpenAI.BadRequestError);
  await assert.rejects(client.chat.completions.create(chat({ model: "other" })), OpenAI.NotFoundError);
  await assert.rejects(new OpenAI({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
});
