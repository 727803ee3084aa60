// The stored keys, and who gave which order.

import { get, list, path, post, remove, session } from "../api.js";
import { h } from "../dom.js";
import { count, day } from "../format.js";
import { ask, badge, button, card, form, heading, input, note, select, table, when } from "../parts.js";

export async function keys({ agent, reload }) {
  const [{ data: stored, any_set: anySet }, audit] = await Promise.all([get("admin/keys"), list("admin/audit")]);

  function reveal({ name, secret }) {
    const field = input("secret", "Secret", {
      value: secret,
      readonly: true,
      class: "code",
      onfocus: (event) => event.target.select(),
    });
    ask(`The secret of ${name}`, "Copy it now. It cannot be shown again.", [field], "Done", async () => {});
    // Only afterwards, since the page's own key may be the one that has changed.
    field.closest("dialog").addEventListener("close", reload);
  }

  async function create({ name, role, scope, perMinute, perDay }) {
    const limits = { requests_per_minute: Number(perMinute) || null, tokens_per_day: Number(perDay) || null };
    const made = await post("admin/keys", { name, role, agents: scope ? [scope] : [], ...limits });
    if (isOpen) session.key = made.secret;
    reveal(made);
  }

  const rotate = ({ name }) =>
    ask(`Rotate ${name}?`, "Its present secret stops working at once.", [], "Rotate", () =>
      post(path`admin/keys/${name}/rotate`).then(reveal),
    );
  const revoke = ({ name }) =>
    ask(`Revoke ${name}?`, "It stops working at once.", [], "Revoke", () =>
      remove(path`admin/keys/${name}`).then(reload),
    );
  const columns = {
    Name: (key) => key.name,
    Role: (key) => key.role,
    Agents: (key) => key.agents.join(", ") || "All",
    "Requests a minute": (key) => (key.requests_per_minute ? count(key.requests_per_minute) : "Any"),
    "Tokens today": (key) => count(key.tokens_today) + (key.tokens_per_day ? ` of ${count(key.tokens_per_day)}` : ""),
    State: (key) => [badge(key.state), key.expires && key.state === "active" && ` until ${day(key.expires)}`],
    Change: (key) =>
      h(
        "div.row",
        button("Rotate", () => rotate(key)),
        key.state === "active" && button("Revoke", () => revoke(key), "danger"),
      ),
  };
  const orders = {
    When: (entry) => when(entry.created),
    Who: (entry) => entry.actor,
    Order: (entry) => h("code", entry.action),
    Outcome: (entry) => badge(entry.outcome ?? "running"),
  };
  // The first key closes an open gateway, and must leave a way back in.
  const isOpen = !anySet;
  const fields = [
    input("name", "Name", { required: true }),
    select("role", "Role", isOpen ? ["admin"] : ["client", "reader", "admin"]),
    select("scope", "Agents", [["", "All"], ...(isOpen ? [] : [agent])]),
    input("perMinute", "Requests a minute", { type: "number", min: 1 }),
    input("perDay", "Tokens a day", { type: "number", min: 1 }),
  ];
  return [
    heading("Keys"),
    card(
      null,
      form(fields, "Create", create),
      isOpen && note("There is no key yet. Once there is one, every request needs a key, so the first is an admin's."),
    ),
    card(null, table(stored, columns, "No key is stored. Those from the environment are not listed.")),
    card("Audit log", table(audit, orders, "No order has been given yet.")),
  ];
}
