// Takes the API, the way to call it and the questions. Prints the answers as JSON.
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [api, how, ...questions] = process.argv.slice(2);
const client = new OpenAI();
const Answer = z.object({ text: z.string() });
const tool = { name: "locate", parameters: z.object({ city: z.string() }) };
const locate = (json) => `${JSON.parse(json).city} is in the north`;

async function chat(messages) {
  const request = { model: "support", messages, tools: [zodFunction(tool)] };
  const reply = await {
    plain: () => client.chat.completions.create(request),
    stream: () => client.chat.completions.stream(request).finalChatCompletion(),
    parse: () => client.chat.completions.parse({ ...request, response_format: zodResponseFormat(Answer, "answer") }),
  }[how]();
  const { message } = reply.choices[0];
  messages.push(message);
  if (!message.tool_calls?.length) return [reply.id, how === "parse" ? message.parsed.text : message.content];
  for (const call of message.tool_calls) {
    messages.push({ role: "tool", tool_call_id: call.id, content: locate(call.function.arguments) });
  }
  return chat(messages);
}

async function responses(input) {
  const request = { model: "support", input, tools: [zodResponsesFunction(tool)] };
  const reply = await {
    plain: () => client.responses.create(request),
    stream: () => client.responses.stream(request).finalResponse(),
    parse: () => client.responses.parse({ ...request, text: { format: zodTextFormat(Answer, "answer") } }),
  }[how]();
  input.push(...reply.output);
  const calls = reply.output.filter((item) => item.type === "function_call");
  if (!calls.length) return [reply.id, how === "parse" ? reply.output_parsed.text : reply.output_text];
  for (const call of calls) {
    input.push({ type: "function_call_output", call_id: call.call_id, output: locate(call.arguments) });
  }
  return responses(input);
}

const history = [];
const turns = [];
for (const content of questions) {
  history.push({ role: "user", content });
  turns.push(await { chat, responses }[api](history));
}
await client.post("/feedback", { body: { id: turns.at(-1)[0], rating: "up" } });
console.log(JSON.stringify(turns.map(([, answer]) => answer)));
