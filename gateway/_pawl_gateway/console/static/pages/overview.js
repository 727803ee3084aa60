// Is it learning, why not, and what changed?

import { get, post, query, session } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { approvalText, clock, count, day, duration, moment, percent, plural } from "../format.js";
import {
  badge,
  button,
  card,
  empty,
  heading,
  link,
  note,
  reason,
  select,
  table,
  toast,
  when,
  withCode,
} from "../parts.js";
import { canaryCard, servingText, shadowCard } from "../traffic.js";

const SPANS = [
  ["", "All, up to a week"],
  ["1", "Last hour"],
  ["24", "Last day"],
  ["168", "Last week"],
  ["720", "Last 30 days"],
];
const TRENDS = { rising: "rising", falling: "falling", unclear: "not clear yet", unrated: "no ratings" };

export async function overview(context) {
  const { agent, api, params } = context;
  const [status, { mcp_servers: servers }] = await Promise.all([
    get(`${api}/status?${query({ hours: params.hours })}`),
    get(api),
  ]);
  const onchange = (event) => (location.hash = `#/${agent}/overview?${query({ hours: event.target.value })}`);
  return [
    heading("Overview", select("hours", "Span", SPANS, params.hours ?? "", { bare: true, onchange })),
    warnings(status, servers),
    h("div.columns", { id: "state" }, approvalCard(agent, status), learnerCard(context, status)),
    canaryCard(context, status),
    shadowCard(context, status),
    charts(agent, status),
    card("What changed", decisions(agent, status.decisions)),
  ];
}
overview.refreshes = true;

function warnings({ engine, model, unlearned }, servers) {
  const down = Object.entries(servers).filter(([, state]) => !["ok", "disabled"].includes(state));
  const problems = [
    ...down.map(([name, why]) => `The MCP server ${name} is down: ${why}`),
    model.summary,
    unlearned.summary,
  ];
  const banner = (text, tone = "bad") => text && h(`p.banner.${tone}`, withCode(text));
  const banners = [
    banner(engine.summary, engine.state === "starting" ? "warn" : "bad"),
    ...problems.map((text) => banner(text)),
  ];
  return banners.some(Boolean) && h("div.stack.tight", { id: "warnings" }, banners);
}

const approvalCard = (agent, { approval, ...status }) =>
  card(
    ["Is it learning? ", badge(approval.trend, TRENDS[approval.trend])],
    h("p.lead", approval.summary),
    h("p.muted", servingText(agent, status)),
    approval.trend !== "unrated" &&
      note(
        "Each rating counts once here. The gate and the report weigh them by rater, and ",
        link(`${agent}/versions`, "Versions"),
        " shows both.",
      ),
  );

function learnerCard({ api, reload }, { learner, paused, only_hosted: hosted }) {
  const route = hosted ? "prompts/train" : "train";
  const order = (path, said) => async () => {
    await post(`${api}/${path}`);
    toast(said);
    await reload();
  };
  return card(
    ["The learner ", badge(learner.state)],
    h("p.lead", withCode(learner.summary)),
    learner.state === "working" && h("progress", { value: learner.progress, "aria-label": "Progress" }),
    learner.last_outcome &&
      note(
        ["working", "queued"].includes(learner.state) ? "The run before this one, on " : "The last run, on ",
        when(learner.last_ended),
        withCode(`, ${/^made/.test(learner.last_outcome) ? "" : "ended as "}${learner.last_outcome}.`),
      ),
    session.isAdmin &&
      h(
        "div.row",
        button(hosted ? "Learn a prompt" : "Train now", order(route, "A run has been asked for."), "primary"),
        paused
          ? button("Resume", order("resume", "Learning goes on."))
          : button("Pause", order("pause", "Learning is paused.")),
      ),
  );
}

function charts(agent, { periods, marks }) {
  const total = periods.reduce((sum, period) => sum + period.requests, 0);
  if (!total)
    return card(
      null,
      empty("No requests in this span. Send one from the ", link(`${agent}/playground`, "playground"), "."),
    );
  const x = [periods[0].start, periods.at(-1).end];
  const days = (x[1] - x[0]) / 86400;
  const axis = { x, xText: days > 3 ? day : days > 0.5 ? moment : clock };
  const points = (has, point) =>
    periods.filter(has).map((period) => {
      const { text, ...values } = point(period);
      return { x: (period.start + period.end) / 2, title: `${moment(period.start)}: ${text}`, ...values };
    });
  const approvals = points(
    (p) => p.approval,
    ({ approval }) => ({ ...approval, y: approval.mean, text: approvalText(approval) }),
  );
  const bars = (y, noun) => ({
    barWidth: periods[0].end - periods[0].start,
    points: points(y, (p) => ({ y: y(p), text: `${count(y(p))} ${noun}` })),
  });
  const failed = (period) => Math.round(period.requests * period.failed_share);
  const failures = periods.some(failed) ? [{ ...bars(failed, "failed"), tone: "bad", name: "failed" }] : [];
  const latency = (rank) =>
    points(
      (p) => p.seconds,
      ({ seconds }) => ({ y: seconds[rank], text: duration(seconds[rank]) }),
    );
  const changes = marks.map(({ at, version, action }) =>
    action.endsWith("rolled_back") ? { x: at, text: `${version} ✕`, tone: "bad" } : { x: at, text: version },
  );
  return [
    card(
      "Approval",
      approvals.length
        ? [
            chart({
              label: "Approval over time",
              ...axis,
              top: 1,
              height: 220,
              yText: percent,
              series: [{ points: approvals }],
              marks: changes,
            }),
            note(
              "Users' ratings, each counted once, by the time of the reply, with 95% intervals. A dashed line is a version going live, or being rolled back (✕).",
            ),
          ]
        : empty(
            "No reply in this span is rated. The ",
            link(`${agent}/review`, "review queue"),
            " has those that would teach most.",
          ),
    ),
    h(
      "div.columns",
      { id: "traffic" },
      card(
        `Traffic: ${plural(total, "request")}`,
        chart({ label: "Requests over time", ...axis, series: [bars((p) => p.requests, "requests"), ...failures] }),
      ),
      card(
        "Latency",
        chart({
          label: "Latency over time",
          ...axis,
          yText: duration,
          series: [
            { name: "median", points: latency("p50") },
            { name: "95th percentile", tone: "warn", points: latency("p95") },
          ],
        }),
      ),
    ),
  ];
}

export const decisions = (agent, rows) =>
  table(
    rows,
    {
      When: (row) => when(row.created),
      Version: ({ version, action }) => {
        const place = action.startsWith("prompt_") ? `${agent}/versions` : `${agent}/versions/${version}`;
        return h("span.whole", version === "base" ? "base" : link(place, version));
      },
      Decision: (row) => badge(row.action),
      Why: (row) => reason(row.reason),
    },
    "Nothing has been decided yet.",
  );
