// What is going wrong: disliked and failed conversations, grouped by what they have in common.

import { get, path, post, session } from "../api.js";
import { h } from "../dom.js";
import { count, percent, plural } from "../format.js";
import { ask, badge, button, card, empty, heading, link, note, textarea, toast, when, withCode } from "../parts.js";

// For each trend: the state whose colour its badge has, and its text.
const TRENDS = {
  shrinking: ["better", "shrinking"],
  growing: ["falling", "growing"],
  unclear: ["unclear", "no clear change"],
  too_early: ["unclear", "too early to tell"],
};
const PARTS = { request: "Asked", reply: "Replied", error: "Error", correction: "Corrected", comment: "Comment" };

const share = (value) => (value > 0 && value < 0.095 ? `${(100 * value).toFixed(1)}%` : percent(value));

export async function problems(context) {
  const found = await get(`${context.api}/problems`);
  const none = "No conversation has been disliked or has failed. When some are, they are grouped here.";
  const title = heading("What is going wrong?");
  if (!found.data.length) return [title, card(null, empty(none))];
  const howToPractise = ` To practise one, set \`agents.${context.agent}.practice.own_work = true\`.`;
  return [
    title,
    note(
      `Of the latest ${plural(found.rated, "rated conversation")}, people disliked ${count(found.disliked)}. `,
      `Of the latest ${plural(found.searched, "conversation")}, ${count(found.faulty)} had an error, or a reply that `,
      "was cut off or empty. A conversation can be in several groups.",
      session.isAdmin && !found.practises && withCode(howToPractise),
    ),
    found.data.map((group) => groupCard(context, group, found)),
  ];
}
problems.refreshes = true;
problems.refreshSeconds = 30;

function groupCard(context, group, { practises }) {
  const { conversations, users, contrast, lesson } = group;
  const size = `${plural(conversations, "conversation")}${users ? ` of ${plural(users, "named user")}` : ""}.`;
  const [first, ...more] = group.examples.map((each) => example(context.agent, each));
  const element = card(
    group.title,
    h(
      "div.row",
      group.trend && badge(...TRENDS[group.trend]),
      note(
        size,
        contrast &&
          ` “${contrast.word}” is in ${share(contrast.disliked)} of disliked conversations, and ${share(contrast.liked)} of liked ones.`,
        !contrast && lesson?.request && ` Their requests often mention: ${lesson.request.replaceAll(" ", ", ")}.`,
      ),
    ),
    h(
      "div.columns",
      h("div.stack.tight", first, more.length > 0 && h("details", h("summary", "More examples"), more)),
      group.by_version.length > 0 && shares(group),
    ),
    session.isAdmin && actions(context, group, practises),
  );
  element.classList.add("group");
  return element;
}

function example(agent, each) {
  const parts = Object.entries(PARTS).filter(([name]) => each[name]);
  return h(
    "div.inset.example",
    h(
      "dl",
      parts.map(([name, label]) => [h("dt", label), h("dd.clipped", each[name])]),
    ),
    note(link(`${agent}/conversations/${each.id}`, "Open"), ` · ${each.version} · `, when(each.created)),
  );
}

function shares({ by_version: spans, earlier, among }) {
  const top = Math.max(...spans.map((each) => each.high));
  const placed = (kind, from, to) => {
    const element = h(`span.${kind}`);
    Object.assign(element.style, { left: `${(100 * from) / top}%`, width: `${(100 * (to - from)) / top}%` });
    return element;
  };
  const range = (each) => `${share(each.low)}–${share(each.high)}`;
  const row = (each) => [
    h("span", each.versions),
    h(
      "span.track",
      { title: range(each) },
      placed("range", each.low, each.high),
      placed("dot", each.share, each.share),
    ),
    h("span.whole", `${share(each.share)} of ${count(each.among)}`),
  ];
  const latest = spans.at(-1);
  return h(
    "div.stack.tight",
    note(`Share of ${among} conversations, with 95% intervals`),
    h("div.shares.small", spans.map(row)),
    earlier && note(`It is ${range(latest)} under ${latest.versions}, against ${range(earlier)} before.`),
  );
}

function actions({ api }, group, practises) {
  const at = api + path`/problems/${group.id}`;
  const freeze = async () => {
    const { name, cases, left_out: leftOut } = await post(`${at}/freeze`);
    const reasons = Object.entries(leftOut).map(([why, times]) => ` ${count(times)} left out: ${why}.`);
    toast(`Froze ${plural(cases, "case")}, which \`pawl eval frozen:${name}\` runs.${reasons.join("")}`);
  };
  const practise = async () => {
    const { marked } = await post(`${at}/practise`);
    toast(`The next run practises ${plural(marked, "request")} first, and writes more like them.`);
  };
  const offer = (text, action, isPossible) => Object.assign(button(text, action), { disabled: !isPossible });
  return h(
    "div.row",
    group.lesson && button("Make a lesson", () => writeLesson(api, group)),
    offer("Practise", practise, practises),
    offer("Make an evaluation set", freeze, group.corrected),
    !group.corrected && note("A set needs corrected replies."),
  );
}

const MOST = 0.8;

function writeLesson(api, { title, lesson, lesson_covers: covered }) {
  // Such a draft is wrong for other requests.
  const required = Boolean(lesson.text) && lesson.request !== null;
  const fields = [
    textarea("text", "Lesson", lesson.text, { required: true }),
    textarea("request", `Only for requests like${required ? "" : " (optional)"}`, lesson.request, { required }),
  ];
  if (lesson.request && covered < MOST)
    fields.push(
      note(`Only ${percent(covered)} of the group's requests have these words. Add words that the others use.`),
    );
  const save = async ({ text, request }) => {
    await post(`${api}/lessons`, { text, request: request.trim() });
    toast("The lesson is in force. It is listed under Lessons.");
  };
  ask(
    "Make a lesson",
    `${title}. Any user's prompt may carry this lesson, exactly as it is written.`,
    fields,
    "Add",
    save,
  );
}
