// Whose ratings count, and how much.

import { get, list, path, post, remove, session } from "../api.js";
import { h } from "../dom.js";
import { count, figure, moment, sentence } from "../format.js";
import { badge, button, card, dangerButton, form, heading, input, note, reason, select, table } from "../parts.js";
import { RATER } from "../rating.js";

const LISTED = 100;

export async function raters({ agent, api, reload }) {
  const [{ standings, unknown, agreement, judges }, quarantines] = await Promise.all([
    get(`${api}/raters`),
    list(`${api}/quarantines`),
  ]);
  // A mark can reach other agents, so a key for some agents may not set one.
  const mayMark = session.isAdmin && session.coversAllAgents;
  const mark = (fields) => post("admin/raters", fields).then(reload);
  const markAs =
    ({ user, key }, standing) =>
    () =>
      mark({ user, key, agent, standing });
  const clear = ({ kind, name, agent: only, key }) =>
    mark({ key, [kind]: name, agent: only, everywhere: true, standing: "normal" });
  const marked = {
    Name: (row) => `${sentence(row.kind)} ${row.name}`,
    Standing: (row) => [
      badge(row.standing),
      row.kind === "user" &&
        unknown.includes(row.name) &&
        note("No user of this name has asked or rated, so this affects nobody yet. Names are matched exactly."),
    ],
    For: (row) => (row.agent ?? "All agents") + (row.key ? `, under the key ${row.key}` : ""),
    Change: mayMark && ((row) => button("Clear", () => clear(row))),
  };
  const block = (row) => {
    const whose = row.user ? `${row.user} under the key ${row.key}` : `everyone under the key ${row.key}`;
    const effect = `The ratings of ${whose} stop counting for ${agent}, in training and at the gate, until you clear the mark.`;
    return dangerButton(
      row.user ? "Block" : "Block the key",
      `Block ${row.user ?? row.key}?`,
      effect,
      markAs(row, "blocked"),
    );
  };
  const lift = (row) => {
    const effect = `The ratings that it covers count again, and the next run learns from them. It covers: ${covers(row)}.`;
    return dangerButton("Lift", `Lift the quarantine ${row.id}?`, effect, () =>
      remove(api + path`/quarantines/${row.id}`).then(reload),
    );
  };
  const weighed = {
    User: (row) => row.user ?? h("span.muted", "Unnamed"),
    Key: (row) => row.key,
    Ratings: (row) => count(row.ratings),
    Weight: (row) => row.weight.toFixed(2),
    Mark: mayMark && ((row) => h("div.row", button("Trust", markAs(row, "trusted")), block(row))),
  };
  const judged = {
    Judge: (row) => [
      row.name,
      " ",
      badge(
        row.trusted ? (row.agreement == null ? "" : "trusted") : "blocked",
        row.trusted ? "its scores count" : "not trusted",
      ),
    ],
    Agreement: (row) => (row.agreement == null ? "Not yet known" : figure(row.agreement)),
    Compared: (row) => count(row.compared),
    "Calls today": (row) => count(row.calls_today),
  };
  const setAside = {
    Quarantine: (row) => h("code", row.id),
    Covers: (row) => sentence(covers(row)),
    Why: (row) => reason(row.reason),
    Change: session.isAdmin && lift,
  };
  const fields = [
    select("kind", "Mark the", ["user", "key"]),
    input("name", "Named", { required: true }),
    select("standing", "As", ["trusted", "blocked"]),
  ];
  const markNamed = async ({ kind, name, standing }, element) => {
    await post("admin/raters", { [kind]: name, agent, standing });
    element.reset();
    await reload();
  };
  return [
    heading("Raters"),
    note(
      "A trusted rater's ratings always count in full, and their corrections become lessons. A blocked rater's do not count. ",
      `This console rates as the user ${RATER}.`,
      session.isAdmin && !mayMark && " Marking a rater takes an admin's key for all agents.",
    ),
    mayMark && card(null, form(fields, "Mark", markNamed)),
    card("Marked by hand", table(standings, marked, "Nobody is marked.")),
    card(
      "Weighed by agreement, the least believed first",
      table(agreement.slice(0, LISTED), weighed, "No rater has been weighed yet. Each run does that."),
      agreement.length > LISTED && note(`These are ${LISTED} of ${count(agreement.length)}.`),
    ),
    judges.length > 0 && card("Judges", table(judges, judged)),
    quarantines.length > 0 && card("Quarantined ratings", table(quarantines, setAside)),
  ];
}
raters.refreshes = true;
raters.refreshSeconds = 9;

function covers({ since, until, tool, key, revision, version, rated_before: before }) {
  const conditions = {
    since: since && moment(since),
    until: until && moment(until),
    "rated before": before && moment(before),
    tool,
    key,
    revision,
    "taught to": version,
  };
  return Object.entries(conditions)
    .flatMap(([name, value]) => (value ? `${name} ${value}` : []))
    .join(", ");
}
