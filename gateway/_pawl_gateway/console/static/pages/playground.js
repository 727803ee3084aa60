// Chat with one version, or two side by side, and rate the replies or choose between them.

import { events, get, list, path, send, session } from "../api.js";
import { fill, h } from "../dom.js";
import { callText, words } from "../format.js";
import { attachments, imagePart } from "../images.js";
import { button, card, empty, form, heading, input, note, problem, select, textarea } from "../parts.js";
import { questionFields } from "../question.js";
import { preferenceButtons, ratingButtons } from "../rating.js";
import { answer, bubble } from "../transcript.js";
import { isServable } from "./version.js";

/** The chats and the unsent message are in `memory`, so that they outlast a look at another page. */
export async function playground({ agent, api, memory }) {
  if (!session.isAdmin)
    return [
      heading("Playground"),
      card(null, empty("The playground sends real requests, which takes an admin's key.")),
    ];
  const [all, described] = await Promise.all([list(`${api}/versions`), get(api)]);
  const { has_teacher: hasTeacher, only_hosted: hosted, conversation_header: header } = described;
  const made = all.filter(isServable).reverse();
  const named = [
    ...made.map(({ name, state }) => [`${agent}@${name}`, `${name} (${words(state)})`]),
    ...(hosted ? [] : [[`${agent}@base`, "base"]]),
    ...(hasTeacher ? [[`${agent}@teacher`, "teacher"]] : []),
  ];
  const board = h("div.columns");
  const chats = (memory.chats ??= []);
  const inUse = () => chats.filter((chat) => chat.model);

  /** A side goes on with its chat under the version that is now chosen. */
  function arrange() {
    const [first, second] = pickers.map((picker) => picker.control.value);
    (chats[0] ??= new Chat(header)).use(first);
    if (second && !chats[1]?.model && chats[1]?.sent !== chats[0].sent) chats[1] = new Chat(header, chats[0]);
    chats[1]?.use(second);
    fill(
      board,
      inUse().map((chat) => chat.element),
    );
  }

  async function say({ text }, element) {
    const [first, second] = inUse();
    if (first.isBusy || second?.isBusy) throw new Error("Wait for the reply. Your message is still here.");
    const wereAlike = first.history === second?.history;
    const files = [...attached.control.files];
    const parts = await Promise.all(files.map(imagePart));
    const said = { text, files, content: files.length ? [...parts, { type: "text", text }] : text };
    message.control.value = "";
    const id = await first.say(said);
    if (!id) message.control.value = [text, message.control.value].filter(Boolean).join("\n");
    // Unless others were chosen while the reply came.
    else if (attached.control.files[0] === files[0]) attached.control.value = "";
    const other = id && (await second?.say(said, id));
    // Once their histories differ, the two sides no longer answer the same request.
    if (other && wereAlike && first.history !== second.history)
      preferenceButtons([id, other]).forEach((each, at) => [first, second][at].element.append(h("div.row", each)));
    element.scrollIntoView({ block: "nearest" });
  }

  const pickers = [
    select("first", "Version", [[agent, "As users get it"], ...named], chats[0]?.model, { onchange: arrange }),
    select("second", "Beside", [["", "Nothing"], ...named], chats[1]?.model, { onchange: arrange }),
  ];
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const message = (memory.message ??= textarea("text", "Message", "", { required: true, autofocus: true, onkeydown }));
  const attached = (memory.attached ??= input("images", "Images", { type: "file", accept: "image/*", multiple: true }));
  const newChat = button("New chat", () => {
    chats.length = 0;
    attached.control.value = "";
    arrange();
    message.control.focus();
  });
  arrange();
  return [
    heading("Playground"),
    described.needs_upstream_key &&
      h("p.banner.warn", "Pawl has no key for the provider. If that needs one, start Pawl with PAWL_UPSTREAM_KEY."),
    card(
      null,
      h("div.fields", pickers),
      note(
        "These are real requests: they are logged, and the first side runs the agent's tools. The second gets its results.",
      ),
    ),
    board,
    card(null, form([message, attached], "Send", say, newChat)),
  ];
}

/** Two sides that say the same must still be two conversations. */
const newName = () => `playground-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;

class Chat {
  element = h("section.card.chat", { role: "log" }, h("h2"));
  model = "";
  isBusy = false;
  // How many of the user's messages have been answered.
  sent = 0;
  #messages = [];
  #headers;
  // Answers the calls that wait for approval.
  #decide = null;

  /** With `other`, it starts from what has been said there. */
  constructor(conversationHeader, other) {
    this.#headers = { [conversationHeader]: newName() };
    if (!other?.sent) return;
    const said = other.#messages.filter(({ role, content }) => role !== "tool" && content);
    [this.sent, this.#messages] = [other.sent, said.map(({ role, content }) => ({ role, content }))];
    this.element.append(note("This side starts from what has been said so far, without the tool calls."));
  }

  get history() {
    return JSON.stringify(this.#messages);
  }

  use(model) {
    if (this.sent && this.model && model && model !== this.model)
      this.element.append(note(`From here on, ${model} answers.`));
    this.model = this.element.ariaLabel = this.element.firstChild.textContent = model;
  }

  /** Returns the reply's id, or null. With `resultsFrom`, its calls are answered from that reply, and no tool is run. */
  async say({ text, files, content }, resultsFrom) {
    if (resultsFrom) this.#headers["x-pawl-results-from"] = resultsFrom;
    this.#decide?.(false);
    this.element.append(bubble("user", text, "you"), attachments(files) || "");
    const id = await this.#send([{ role: "user", content }]);
    if (id) this.sent++;
    return id;
  }

  async #send(more = []) {
    const place = h("div.stack.tight", bubble("assistant", "…"));
    this.element.append(place);
    this.isBusy = true;
    try {
      const record = await get(path`admin/interactions/${await this.#stream([...this.#messages, ...more], place)}`);
      const { content, tool_calls: calls } = record.reply;
      this.#messages.push(...more, { role: "assistant", content, tool_calls: calls });
      fill(place, answer(record), calls && this.#approval(calls), ratingButtons(record));
      return record.id;
    } catch (error) {
      fill(place, problem(error.message));
      return null;
    } finally {
      this.isBusy = false;
    }
  }

  /** Returns the reply's id. */
  async #stream(messages, place) {
    const response = await send(
      "POST",
      "v1/chat/completions",
      { model: this.model, messages, stream: true },
      undefined,
      this.#headers,
    );
    let [id, text] = [null, ""];
    for await (const chunk of events(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      [id, text] = [chunk.id, text + (chunk.choices[0]?.delta.content ?? "")];
      fill(place, bubble("assistant", text || "…", response.headers.get("x-pawl-version")));
    }
    return id;
  }

  #approval(calls) {
    const questions = new Map(calls.filter(({ id }) => id.startsWith("mcpq_")).map((c) => [c.id, questionFields(c)]));
    const wanted = calls
      .filter(({ id }) => !questions.has(id))
      .map((call) => callText(JSON.parse(call.function.arguments)))
      .join(", ");
    const choose = (approve) => () => {
      this.#decide(approve);
      return this.#send();
    };
    const row = h(
      "div.row",
      [...questions.values()].map((question) => question.element),
      wanted !== "" && h("span", "May it run ", h("code", wanted), "?"),
      button("Approve", choose(true)),
      button("Deny", choose(false)),
    );
    this.#decide = (approve) => {
      const answers = calls.map(({ id }) => {
        const content = JSON.stringify({ approve, content: approve ? questions.get(id)?.read() : undefined });
        return { role: "tool", tool_call_id: id, content };
      });
      // They stay in the history even if the request then fails, since the tool may have run.
      this.#messages.push(...answers);
      this.#decide = null;
      fill(row, note(approve ? "Approved." : "Denied."));
    };
    return row;
  }
}
