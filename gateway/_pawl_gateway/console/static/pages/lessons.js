// The lessons that prompts carry until the weights have learned them.

import { list, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { ask, badge, button, card, form, heading, link, note, table, textarea } from "../parts.js";

const LISTED = 200;

const fields = (lesson = {}) => [
  textarea("text", "Lesson", lesson.text, { required: true }),
  textarea("request", "Only for requests like (optional)", lesson.request),
];

export async function lessons({ agent, api, params, reload }) {
  const all = await list(`${api}/lessons`);
  const start = Math.min(Math.max(Number(params.from) || 0, 0), Math.max(all.length - 1, 0));
  const turn = (text, from) => link(`${agent}/lessons?from=${Math.max(from, 0)}`, text);
  const at = (lesson) => api + path`/lessons/${lesson.id}`;
  const save =
    (url) =>
    ({ text, request }) =>
      post(url, { text, request: request.trim() }).then(reload);
  const edit = (lesson) =>
    ask("Edit this lesson", "Once edited, it never retires.", fields(lesson), "Save", save(at(lesson)));
  const forget = (lesson) =>
    ask("Forget this lesson?", "It is deleted, from the prompts in the log too.", [], "Forget", () =>
      remove(at(lesson)).then(reload),
    );
  const columns = {
    Lesson: (row) => h("span.said", row.text),
    For: (row) =>
      row.interaction
        ? link(`${agent}/conversations/${row.interaction}`, row.request)
        : (row.request ?? "All requests"),
    State: (row) => [badge(row.state), row.reason && note(sentence(row.reason))],
    Change: (row) =>
      h(
        "div.row",
        button("Edit", () => edit(row)),
        button("Forget", () => forget(row), "danger"),
      ),
  };
  const none = [
    "There are none. Write one above, or ",
    link(`${agent}/raters`, "trust a rater"),
    ", whose corrections then become lessons.",
  ];
  return [
    heading("Lessons"),
    card(null, form(fields(), "Add", save(`${api}/lessons`))),
    card(
      null,
      table(all.slice(start, start + LISTED), columns, none),
      all.length > LISTED &&
        h(
          "div.row",
          note(`${start + 1} to ${Math.min(start + LISTED, all.length)} of ${all.length}, the latest first.`),
          start > 0 && turn("Newer", start - LISTED),
          start + LISTED < all.length && turn("Older", start + LISTED),
        ),
    ),
  ];
}
