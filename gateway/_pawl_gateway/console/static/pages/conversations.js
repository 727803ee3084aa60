// Searches and filters the log.

import { get, query } from "../api.js";
import { fill, h } from "../dom.js";
import { callText } from "../format.js";
import { badge, button, card, form, heading, input, link, note, select, table, when } from "../parts.js";

const PAGE = 50;
// Each request looks at 10,000. After these many, it waits to be asked.
const REQUESTS_UNASKED = 10;

const any = (...values) => [["", "Any"], ...values];

export async function conversations({ agent, params, signal }) {
  const rows = [];
  const [found, footer] = [h("div"), h("div.row", { "aria-live": "polite" })];
  let before = null;

  async function fetchPage() {
    const page = await get(`admin/interactions?${query({ ...params, agent, before, limit: PAGE })}`, undefined, signal);
    rows.push(...page.data);
    before = page.next;
    const nothing = before
      ? "Nothing so far."
      : query(params)
        ? "Nothing matches."
        : "No requests have been logged yet.";
    fill(found, table(rows, columns(agent), nothing));
  }

  async function searchOn(wanted) {
    fill(footer, note("Searching further back…"));
    try {
      for (let requests = 1; before && rows.length < wanted && requests < REQUESTS_UNASKED; requests++)
        await fetchPage();
    } finally {
      fill(footer, before && button("Show older", () => searchOn(rows.length + PAGE)));
    }
  }

  await fetchPage();
  searchOn(PAGE).catch((error) => fill(footer, h("p.problem", error.message)));
  const fields = [
    h(
      "label.wide",
      "Search",
      h("input", { name: "q", type: "search", value: params.q, placeholder: "Words in a request, call or answer" }),
    ),
    select("rating", "Rating", any("up", "down", "none"), params.rating),
    select("status", "Status", any("completed", "failed", "aborted"), params.status),
    input("version", "Version", { value: params.version }),
    input("user", "User", { value: params.user }),
  ];
  const filter = (values) => (location.hash = `#/${agent}/conversations?${query(values)}`);
  return [heading("Conversations"), card(null, form(fields, "Search", filter)), card(null, found, footer)];
}

const columns = (agent) => ({
  When: (row) => when(row.created),
  Request: (row) => h("span.clipped", link(`${agent}/conversations/${row.id}`, row.request.trim() || "(no text)")),
  Reply: (row) => [
    row.status !== "completed" && badge(row.status),
    row.calls.length > 0 && h("code.clipped", row.calls.map(callText).join(", ")),
    h("span.clipped.muted", row.reply.content?.slice(0, 300)),
  ],
  Version: (row) => h("span.whole", row.version),
  Rating: (row) => row.approval != null && badge(row.approval > 0.5 ? "up" : "down"),
  Learning: ({ learning }) =>
    learning.status !== "unrated" && h("span", { title: learning.reason }, badge(learning.status)),
});
