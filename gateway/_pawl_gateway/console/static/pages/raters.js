// Whose ratings count, and how much.

import { get, list, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { count, figure, moment, sentence } from "../format.js";
import { badge, button, card, form, heading, input, note, select, table } from "../parts.js";
import { RATER } from "../rating.js";

const LISTED = 100;

export async function raters({ agent, api, reload }) {
  const [{ standings, unknown, agreement, judges }, quarantines] = await Promise.all([
    get(`${api}/raters`),
    list(`${api}/quarantines`),
  ]);
  const mark = (fields) => post("admin/raters", fields).then(reload);
  const markAs =
    ({ user, key }, standing) =>
    () =>
      mark({ user, key, agent, standing });
  const clear = ({ kind, name, agent: only, key }) =>
    mark({ key, [kind]: name, agent: only, everywhere: !only && !key, standing: "normal" });
  const marked = {
    Name: (row) => `${sentence(row.kind)} ${row.name}`,
    Standing: (row) => [
      badge(row.standing),
      row.kind === "user" &&
        unknown.includes(row.name) &&
        note("No user of this name has asked or rated, so this affects nobody yet. Names are matched exactly."),
    ],
    For: (row) => (row.agent ?? "All agents") + (row.key ? `, under the key ${row.key}` : ""),
    Change: (row) => button("Clear", () => clear(row)),
  };
  const weighed = {
    User: (row) => row.user ?? h("span.muted", "Unnamed"),
    Key: (row) => row.key,
    Ratings: (row) => count(row.ratings),
    Weight: (row) => row.weight.toFixed(2),
    Mark: (row) =>
      h(
        "div.row",
        button("Trust", markAs(row, "trusted")),
        button(row.user ? "Block" : "Block the key", markAs(row, "blocked"), "danger"),
      ),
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
    Covers: covers,
    Why: (row) => row.reason && sentence(row.reason),
    Change: (row) => button("Lift", () => remove(api + path`/quarantines/${row.id}`).then(reload)),
  };
  const fields = [
    select("kind", "Mark the", ["user", "key"]),
    input("name", "Named", { required: true }),
    select("standing", "As", ["trusted", "blocked"]),
  ];
  return [
    heading("Raters"),
    card(
      "Marked by hand",
      form(fields, "Mark", ({ kind, name, standing }) => mark({ [kind]: name, agent, standing })),
      note(
        `A trusted rater is never capped or doubted, and their corrections become lessons. This console rates as the user ${RATER}.`,
      ),
      standings.length > 0 && table(standings, marked),
    ),
    card(
      "Weighed by agreement, the least believed first",
      table(agreement.slice(0, LISTED), weighed, "No rater has been weighed yet. Each run does that."),
      agreement.length > LISTED && note(`These are ${LISTED} of ${count(agreement.length)}.`),
    ),
    judges.length > 0 && card("Judges", table(judges, judged)),
    quarantines.length > 0 && card("Quarantined ratings", table(quarantines, setAside)),
  ];
}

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
  return sentence(
    Object.entries(conditions)
      .flatMap(([name, value]) => (value ? `${name} ${value}` : []))
      .join(", "),
  );
}
