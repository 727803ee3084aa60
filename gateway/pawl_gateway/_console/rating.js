// The buttons that rate a reply, and the dialog that corrects it.

import { post } from "./api.js";
import { h } from "./dom.js";
import { ask, button, select, textarea } from "./parts.js";

// Without a name of its own, a rating would count as that of the conversation's user.
export const RATER = "pawl-console";

export const SHORTCUTS = { Up: "u", Down: "d", Correct: "c" };

/** `done` is called once a rating is stored. */
export function ratingButtons(record, done = () => {}, { hints = false } = {}) {
  const own = record.feedback.find((each) => each.user === RATER && each.target === "interaction");
  const rate = async (opinion) => {
    const { note } = await post("v1/feedback", { id: record.id, user: RATER, ...opinion });
    mark(opinion);
    if (note && opinion.correction) throw new Error(note);
    await done(opinion);
  };
  const actions = {
    Up: () => rate({ rating: "up" }),
    Down: () => rate({ rating: "down" }),
    Correct: () => correct(record, rate),
  };
  const buttons = Object.entries(actions).map(([name, action]) => {
    const element = button([name, hints && [" ", h("kbd", { "aria-hidden": "true" }, SHORTCUTS[name])]], action);
    if (hints) element.ariaKeyShortcuts = SHORTCUTS[name];
    return element;
  });
  function mark(opinion) {
    const chosen = opinion && (opinion.correction || opinion.comment ? 2 : ["up", "down"].indexOf(opinion.rating));
    buttons.forEach((element, at) => (element.ariaPressed = String(at === chosen)));
  }
  mark(own);
  return h("div.row", { role: "group", "aria-label": "Rate" }, buttons);
}

function correct(record, rate) {
  const made = record.steps.flatMap((step) => step.tool_calls)[0]?.function ?? { name: "", arguments: "{}" };
  const offered = new Set(record.steps.flatMap((step) => step.tools).map((tool) => tool.function.name));
  const said = record.reply.content ?? "";
  const callFields = [
    select("name", "Tool", [["", "None"], ...offered], made.name),
    textarea("given", "Arguments, as JSON", made.arguments, { class: "code", rows: 3, autofocus: !!made.name }),
  ];
  const fields = [
    ...(offered.size ? callFields : []),
    textarea("answer", offered.size ? "Or else the answer" : "Answer", said, { rows: offered.size ? 2 : 6 }),
    textarea("comment", "Or say what was wrong"),
  ];
  ask("Correct this reply", "Change it to what it should have been.", fields, "Save", async (typed) => {
    const isNewCall = typed.name && (typed.name !== made.name || typed.given !== made.arguments);
    // With no tool in place of one, the answer should have come at the first step.
    const dropsCall = made.name && typed.name === "";
    const answer = dropsCall || typed.answer.trim() !== said.trim() ? typed.answer.trim() : "";
    const [correction, comment] = [isNewCall ? asCall(typed) : answer || null, typed.comment.trim() || null];
    if (!correction && !comment) throw new Error("Nothing has been changed.");
    const step = dropsCall ? record.steps.findIndex((each) => each.tool_calls.length) : null;
    await rate({ rating: "down", correction, comment, step });
  });
}

function asCall({ name, given }) {
  try {
    JSON.parse(given);
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`);
  }
  return { tool_calls: [{ function: { name, arguments: given } }] };
}
