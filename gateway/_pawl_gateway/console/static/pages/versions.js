// The line of versions, how their training went, and the runs behind them.

import { get, list } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { percent, plural } from "../format.js";
import { badge, card, heading, link, note, reason, table, twoLines, when } from "../parts.js";
import { promptCards } from "../prompts.js";
import { WEIGHTING, canaryCard, servingCard, shadowCard } from "../traffic.js";

const LISTED = 100;

export async function versions(context) {
  const { agent, api } = context;
  const [status, all, runs, prompts] = await Promise.all([
    get(`${api}/status?hours=1`),
    list(`${api}/versions`),
    list(`${api}/runs?limit=10`),
    list(`${api}/prompts?limit=5`),
  ]);
  const shown = all
    .filter((each, at) => at >= all.length - LISTED || ["live", "canary"].includes(each.state))
    .reverse();
  const named = (name) => h("span.whole", name === "base" ? name : link(`${agent}/versions/${name}`, name));
  const { versions: plain, weighted } = status.approval;
  const line = {
    Version: (row) => named(row.name),
    State: (row) => h("div.row", badge(row.state), status.pinned && row.name === status.live && badge("pinned")),
    Parent: (row) => named(row.parent),
    Made: (row) => when(row.created),
    Approval: ({ name }) => plain[name] && twoLines(percent(plain[name].mean), plural(plain[name].ratings, "rating")),
    "Weighted approval": ({ name }) =>
      weighted[name]?.mean != null && twoLines(percent(weighted[name].mean), plural(weighted[name].raters, "rater")),
    Why: (row) => reason(row.reason),
  };
  const outcomes = {
    Asked: (run) => when(run.created),
    Status: (run) => badge(run.status),
    Made: (run) => run.version && named(run.version),
    Why: (run) => reason(run.reason),
  };
  return [
    heading("Versions"),
    servingCard(context, status),
    canaryCard(context, status),
    shadowCard(context, status),
    card(
      "Lineage",
      table(shown, line, "There is no version yet. The first run that learns something makes v1."),
      shown.some(({ name }) => weighted[name]) &&
        note(
          `Both figures are of the agent's latest 5,000 ratings. Approval counts each rating once, as the overview does. ${WEIGHTING}`,
        ),
      all.length > shown.length && note(`These are the latest of ${all.length}.`),
    ),
    promptCards(context, prompts),
    curves(shown.toReversed()),
    card("Latest runs", table(runs, outcomes, "No run has trained weights yet.")),
  ];
}
versions.refreshes = true;

function curves(made) {
  const number = (version) => Number(version.name.slice(1));
  const curve = (title, value, options) => {
    const points = made.map((each) => ({ x: number(each), y: value(each.evidence) })).filter(({ y }) => y != null);
    const axis = points.length > 1 && { x: [points[0].x, points.at(-1).x], xText: (x) => `v${x}` };
    return (
      axis &&
      card(title, chart({ label: `${title}, by version`, ...axis, height: 140, series: [{ points }], ...options }))
    );
  };
  const cards = [
    curve("Loss", (evidence) => evidence.loss),
    curve("KL from the parent", (evidence) => evidence.after?.kl),
    curve("Chance of a valid call", (evidence) => evidence.after?.valid_calls, { top: 1, yText: percent }),
  ];
  return cards.some(Boolean) && h("div.columns", cards);
}
