// The buttons that rate a reply, and the dialog that corrects it.

import { post } from "./api.js";
import { h } from "./dom.js";
import { ask, button, input, textarea } from "./parts.js";

// Without a name of its own, a rating would count as that of the conversation's user.
export const RATER = "pawl-console";

export const SHORTCUTS = { Up: "u", Down: "d", Correct: "c" };

/** `done` is called once a rating is stored. */
export function ratingButtons(record, done = () => {}, { hints = false } = {}) {
  const own = record.feedback.find((each) => each.user === RATER && each.target === "interaction");
  const rate = async (opinion) => {
    await post("v1/feedback", { id: record.id, user: RATER, ...opinion });
    mark(opinion);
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
  const made = record.steps.flatMap((step) => step.tool_calls)[0]?.function;
  const said = record.reply.content ?? "";
  const fields = [
    made && input("name", "Tool", { value: made.name }),
    made && textarea("given", "Arguments, as JSON", made.arguments, { class: "code", rows: 3, autofocus: true }),
    textarea("answer", made ? "Or else the answer" : "Answer", said, { rows: made ? 2 : 6 }),
    textarea("comment", "Or say what was wrong"),
  ];
  ask("Correct this reply", "Change it to what it should have been.", fields.filter(Boolean), "Save", async (typed) => {
    const isNewCall = made && (typed.name !== made.name || typed.given !== made.arguments);
    const correction = isNewCall ? asCall(typed) : typed.answer.trim() !== said.trim() ? typed.answer.trim() : null;
    if (!correction && !typed.comment.trim()) throw new Error("Nothing has been changed.");
    await rate({ rating: "down", correction: correction || null, comment: typed.comment.trim() || null });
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
