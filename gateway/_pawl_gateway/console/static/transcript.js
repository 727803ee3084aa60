// An interaction as it happened: the client's messages, and each step with its tool calls.

import { h } from "./dom.js";
import { images } from "./images.js";
import { callText, duration, plural, sentence } from "./format.js";
import { badge, folded, link, note, withCode } from "./parts.js";

const partsOf = (content) => (Array.isArray(content) ? content : [{ text: content ?? "" }]);
const urlOf = (part) => part.image_url?.url ?? part.image_url;
const textOf = (part) => part.text ?? (urlOf(part) ? "[image]" : `[${part.type}]`);

export const bubble = (role, text, who = role) =>
  h(`div.message.${role === "assistant" ? role : ""}`, h("div.who", sentence(who)), h("div.said", text));

export function message({ role, content, tool_calls: calls = [] }) {
  const said = bubble(
    role,
    [...partsOf(content).map(textOf), ...calls.map((call) => callText(call.function))].filter(Boolean).join("\n"),
  );
  return role === "system" ? folded("System message", said) : said;
}

function withImages(record, { content, ...rest }) {
  const parts = partsOf(content);
  const others = parts.filter((part) => !urlOf(part));
  return [
    (others.length > 0 || rest.tool_calls) && message({ ...rest, content: others }),
    images(record, parts.map(urlOf).filter(Boolean), `From the ${rest.role}`),
  ];
}

function call({ id, function: made }, results, record, when) {
  const result = results.find((each) => each.call_id === id);
  const outcome = result ? duration(result.seconds) : "handed to the client";
  const who = h("div.who", `Tool call · ${outcome} `, result?.failed && badge("failed"));
  return h("div.message.call", who, h("pre", callText(made)), result && returned(result, record, when));
}

const returned = (result, record, when) => [
  h("pre.muted", `→ ${result.content}`),
  images(record, result.images, `From ${result.name}, ${when}`),
];

function step({ purpose, content, reasoning, tool_calls: calls, tool_results: results }, record, number) {
  if (purpose === "summary") return folded("Summary of the earlier messages", bubble("assistant", content));
  return [
    reasoning && folded("Reasoning", bubble("assistant", reasoning)),
    (content.trim() || !calls.length) && bubble("assistant", content.trim() || "(nothing)", record.version),
    calls.map((each) => call(each, results, record, `in step ${number}`)),
  ];
}

function question(request) {
  const { name, arguments: asked } = JSON.parse(request.function.arguments);
  return h("div.message.call", h("div.who", `${name} asks the user`), h("div.said", JSON.parse(asked).message));
}

export function answer(record) {
  if (!record.stored) return note("Its request had store: false, so only its usage was kept.");
  return [
    record.approved.map((result) =>
      h("div.message.call", h("div.who", `Approved: ${result.name}`), returned(result, record, "once approved")),
    ),
    record.steps.map((each, at) => step(each, record, at + 1)),
    record.reply.tool_calls?.filter(({ id }) => id.startsWith("mcpq_")).map(question),
    record.finish_reason === "length" && note("It was cut off at its limit."),
    record.error && h("p.problem", withCode(record.error)),
  ];
}

export const transcript = (record) =>
  h("div.stack.tight", record.messages.map((each) => withImages(record, each)), answer(record));

export function usage({ steps, seconds }) {
  const total = (kind) => steps.reduce((sum, each) => sum + (each.usage[kind] ?? 0), 0);
  return `${plural(steps.length, "step")}, ${total("prompt_tokens")} + ${total("completion_tokens")} tokens, ${duration(seconds)}`;
}

export function learningText({ status, reason, versions }, agent) {
  const learners = versions.slice(0, 3).map((name, at) => [at ? ", " : "", link(`${agent}/versions/${name}`, name)]);
  if (status === "learned") return ["By ", learners, versions.length > 3 && ` and ${versions.length - 3} more`, "."];
  if (status === "waiting" && !reason) return "No run has seen its latest rating yet.";
  if (status === "unrated") return "Nobody has rated it.";
  return withCode(`${sentence(reason ?? "the run that saw it made no version that could be served")}.`);
}
