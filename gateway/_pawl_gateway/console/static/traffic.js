// The orders that move traffic, and the canary's progress.

import { post, session } from "./api.js";
import { h } from "./dom.js";
import { count, percent } from "./format.js";
import { ask, badge, button, card, dangerButton, link, note, reason, select, table, toast, when } from "./parts.js";

export const WEIGHTING =
  "Weighted approval is what the gate goes by. One person's ratings count for five at most, " +
  "and blocked or quarantined ratings do not count.";

/** The name of what answers in the place of a version. For the base model, that may be the teacher. */
const servingAs = (state, version) =>
  version !== state.live ? version : state.teacher_serves ? "the teacher" : (state.outgoing ?? version);

/** An order is refused if another version has gone live since `state` was read. */
async function order({ api, agent, reload }, state, route, fields) {
  const now = await post(`${api}/${route}`, { ...fields, if_live: state.live });
  toast(
    `${agent} serves ${servingAs(now, now.live)}${now.canary ? `, with ${now.canary.version} as its canary` : ""}.`,
  );
  await reload();
}

const trialEnding = ({ canary }, unless) =>
  canary && canary.version !== unless ? ` The trial of ${canary.version} ends.` : "";

export function promoteButton(context, state, version) {
  const live = servingAs(state, state.live);
  const effect = `${version} takes over from ${live} for ${context.agent}, whatever the gate has found.${trialEnding(state, version)}`;
  const shares = [["", "All new conversations"]];
  if (state.canary?.version !== version) shares.push(["yes", "A canary's share, and the ratings decide"]);
  const go = ({ canary }) => order(context, state, "promote", { version, canary: !!canary });
  const open = () => ask(`Promote ${version}?`, effect, [select("canary", "It gets", shares)], "Promote", go);
  return session.isAdmin && Object.assign(button(`Promote ${version}`, open), { title: effect });
}

/** Goes from the live version to `version`. If that is the live one, it ends the canary's trial. */
export function rollbackButton(context, state, version) {
  const { live, canary, served_before: earlier } = state;
  const endsTrial = version === live;
  const undone = endsTrial ? [canary.version] : [live, ...earlier.slice(0, earlier.indexOf(version))];
  const blame = [
    ["", "Quarantine them, so that the fault is not built again"],
    ["yes", "Learn them again; they were not at fault"],
  ];
  const named = endsTrial && !canary.challenge ? canary.version : version;
  const go = ({ keep }) => order(context, state, "rollback", { version: named, keep_ratings: !!keep });
  const text = endsTrial ? `End the trial of ${canary.version}` : `Roll back to ${version}`;
  const effect = [
    `This undoes ${undone.join(", ")}. Conversations go to ${servingAs(state, version)}, `,
    `and ${context.agent} goes on learning from ${version}.${endsTrial ? "" : trialEnding(state)}`,
  ].join("");
  const fields = () => [select("keep", `The ratings learned since ${version}`, blame)];
  return session.isAdmin && dangerButton(text, `${text}?`, effect, go, fields);
}

function pinButton(context, state) {
  const { pinned } = state;
  const live = servingAs(state, state.live);
  const [verb, effect] = pinned
    ? ["Unpin", `The gate may replace ${live} again, with a version that passes it.`]
    : ["Pin", `Until you unpin or replace it, ${live} stays live. Learning goes on.${trialEnding(state)}`];
  const open = () => ask(`${verb} ${live}?`, effect, [], verb, () => order(context, state, verb.toLowerCase()));
  return session.isAdmin && Object.assign(button(`${verb} ${live}`, open), { title: effect });
}

export function servingText(agent, { live, outgoing, pinned, teacher_serves: isTeacher }) {
  const name = outgoing ?? live;
  const serving = isTeacher
    ? "The teacher"
    : name === "base"
      ? "The base model"
      : link(`${agent}/versions/${name}`, name);
  return [serving, pinned ? " is live and pinned, so the gate will not replace it." : " is live."];
}

/** What serves, and the latest decision, which is where a canary's outcome shows once its card has gone. */
export function servingCard(context, status) {
  const last = status.decisions.find(({ action }) => !/^prompt_|pinned|paused|resumed/.test(action));
  const [previous] = status.served_before;
  return card(
    ["What serves ", status.pinned && badge("pinned")],
    h("p.lead", servingText(context.agent, status)),
    last &&
      h(
        "p",
        h("span.muted", "Latest decision, ", when(last.created), ": "),
        `${last.version} `,
        badge(last.action),
        " ",
        reason(`${last.reason}.`),
      ),
    session.isAdmin && h("div.row", pinButton(context, status), previous && rollbackButton(context, status, previous)),
  );
}

export const shadowCard = ({ agent }, { shadow }) =>
  shadow &&
  card(
    [link(`${agent}/versions/${shadow.version}`, shadow.version), " is in shadow, where no user sees it"],
    h("p", reason(`${shadow.standing}.`)),
  );

export function canaryCard(context, state) {
  const { canary, live, teacher_serves: isTeacher } = state;
  if (!canary) return null;
  const share = (mean) => (mean == null ? "–" : percent(mean));
  const arms = table(["canary", "live"], {
    Version: (side) => [side === "canary" ? canary.version : isTeacher ? "teacher" : live, " ", badge(side)],
    Replies: (side) => count(Math.round(canary.errors[side].count)),
    Errors: (side) => share(canary.errors[side].mean),
    Ratings: (side) => count(Math.round(canary.ratings[side].count)),
    Raters: (side) => count(Math.round(canary.ratings[side].raters)),
    "Weighted approval": (side) => share(canary.ratings[side].mean),
  });
  return card(
    [
      link(`${context.agent}/versions/${canary.version}`, canary.version),
      canary.thresholds
        ? ` answers about ${percent(canary.answers)} of requests, where it is sure`
        : ` is on trial, with ${percent(canary.share)} of conversations`,
    ],
    h("p", reason(`${canary.standing}.`)),
    arms,
    note(`These count only conversations that began during the trial. ${WEIGHTING}`),
    canary.ratings.difference &&
      note("The range of points compares each rater with themself, so its middle may not be the gap in this table."),
    canary.guardrails.map((each) => h("p", badge(each.status), " ", each.text)),
    canary.quiet &&
      note(
        "Few people rate, so the ratings may never decide. Try it in the playground, and promote it if you like it.",
      ),
    session.isAdmin &&
      h("div.row", promoteButton(context, state, canary.version), rollbackButton(context, state, live)),
  );
}
