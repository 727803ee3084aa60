// The dialog that corrects a reply: its tool calls, as forms made from the tools' schemas, and its answer.

import { fill, h } from "./dom.js";
import { ask, select, textarea } from "./parts.js";
import { hasEdits } from "./redraw.js";
import { isObject, parseExactly, schemaFields } from "./schema.js";

/** `own` is what this console has saved of the reply before. `rate` stores a list of opinions. */
export function correct(record, own, rate) {
  const acts = record.steps.map((step, number) => ({ ...step, number })).filter((step) => step.purpose === "act");
  const calling = acts.filter((step) => step.tool_calls.length);
  const editable = calling.length ? calling : acts.slice(0, 1).filter((step) => step.tools.length);
  const saved = (step) => own.find((each) => each.step === step)?.correction;
  const editors = editable.map((step, at) => {
    const earlier = saved(step.number) ?? (at === 0 && saved(null)?.tool_calls ? saved(null) : step);
    const calls = (earlier.tool_calls ?? []).map((call) => call.function);
    const length = Math.max(step.tool_calls.length, calls.length, 1);
    return { step, calls: Array.from({ length }, (_, index) => callEditor(step, calls[index], index)) };
  });
  const said = (record.reply.content ?? "").trim();
  const savedAnswer = own.map(({ correction }) => correction?.content ?? correction).find((each) => each?.length);
  const fields = [
    ...editors.flatMap(({ calls }) => calls.map((each) => each.element)),
    textarea("answer", "Answer", savedAnswer ?? said, { rows: editors.length ? 3 : 6 }),
    textarea("comment", "Or say what was wrong", own.find((each) => each.comment)?.comment),
  ];
  ask("Correct this reply", "Change it to what it should have been.", fields, "Save", async (typed) => {
    const answer = spaced(typed.answer) === spaced(said) ? "" : typed.answer.trim();
    const [corrections, comment] = [correctionsOf(editors, answer, acts), typed.comment.trim()];
    if (!corrections.size && !comment && !own.length) throw new Error("Nothing has been changed.");
    // Empty text takes back what was saved before and is no longer in the dialog.
    const steps = new Set([null, ...corrections.keys(), ...own.map((each) => each.step)]);
    const opinion = (step) => ({ step, rating: "down", correction: corrections.get(step) ?? "" });
    await rate([...steps].map((step) => (step == null ? { ...opinion(step), comment } : opinion(step))));
  });
}

/** Without the spaces that change nothing. Line breaks and indentation stay. */
const spaced = (text) =>
  text
    .replace(/(\S) +/g, "$1 ")
    .replace(/ +$/gm, "")
    .trim();

function argumentsOf(call) {
  try {
    const given = typeof call.arguments === "string" ? parseExactly(call.arguments) : call.arguments;
    return isObject(given) ? given : null;
  } catch {
    return null;
  }
}

/** The same text for calls that differ only in spaces, or in the order of their arguments. */
function canonical(calls) {
  const tidy = (_, value) =>
    isObject(value)
      ? Object.fromEntries(Object.entries(value).sort(([one], [other]) => (one < other ? -1 : 1)))
      : typeof value === "string"
        ? spaced(value)
        : value;
  return JSON.stringify(
    calls.map((call) => [call.name, argumentsOf(call) ?? call.arguments]),
    tidy,
  );
}

/** A choice of tool, and that tool's fields. `read` returns the call, or null for none. */
function callEditor(step, call, index) {
  const schemas = new Map(step.tools.map(({ function: tool }) => [tool.name, tool.parameters ?? { properties: {} }]));
  const given = (call && argumentsOf(call)) ?? {};
  // Each tool keeps its fields, so that going back to one loses nothing.
  const [forms, place] = [new Map(), h("div")];

  function choose(name) {
    const schema = schemas.get(name) ?? {};
    const shared = Object.entries(given).filter(([key]) => name === call.name || key in (schema.properties ?? {}));
    if (name && !forms.has(name)) forms.set(name, schemaFields(schema, Object.fromEntries(shared)));
    fill(place, forms.get(name)?.element);
  }

  const names = [["", "None"], ...new Set([...schemas.keys(), ...(call ? [call.name] : [])])];
  const onchange = (event) => choose(event.target.value);
  const tool = select(null, index ? `Tool ${index + 1}` : "Tool", names, call?.name ?? "", { onchange });
  const element = h("div.stack.tight.editor", tool, place);
  choose(tool.control.value);

  function read() {
    const name = tool.control.value;
    if (!hasEdits(element)) return call;
    return name ? { name, arguments: JSON.stringify(forms.get(name).read()) } : null;
  }
  return { element, read };
}

/** By the number of the step that each is for, or null for the reply as a whole. `answer` is empty if unchanged. */
function correctionsOf(editors, answer, acts) {
  const [corrections, last] = [new Map(), acts.at(-1)?.number];
  for (const { step, calls: fields } of editors) {
    const calls = fields.map((each) => each.read()).filter(Boolean);
    if (canonical(calls) === canonical(step.tool_calls.map((each) => each.function))) continue;
    if (!calls.length) {
      if (!answer)
        throw new Error("The answer was written after the call. With no tool, write the answer it should give.");
      return corrections.set(step.number, { content: answer });
    }
    // The gateway gives a whole reply's calls to the first step that called such a tool, or else to the first step.
    const calledOne = ({ tool_calls: made }) =>
      made.some((each) => calls.some(({ name }) => name === each.function.name));
    const isImplied = step === editors[0].step && (acts.find(calledOne) ?? acts[0]) === step;
    const withAnswer = answer && step.number === last;
    const message = { tool_calls: calls.map((each) => ({ function: each })), ...(withAnswer && { content: answer }) };
    corrections.set(isImplied ? null : step.number, message);
    if (withAnswer) return corrections;
  }
  return answer ? corrections.set(corrections.size ? last : null, answer) : corrections;
}
