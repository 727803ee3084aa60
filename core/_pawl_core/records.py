"""The records that the gateway and the learner share through the store. All times are Unix seconds.

A request is logged as an `Interaction`, with a `Step` for each engine call. Raters give `Feedback` on it. A `Run` of
the learner trains a `Version` from that feedback, which is tried as a `Canary`; each move is logged as a `Decision`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import ClassVar, Literal

from _pawl_core.images import image_part, image_urls
from _pawl_core.json import Json
from _pawl_core.lesson_prompt import quoted, without_lessons

# The version name of the base model, with no adapter.
BASE = "base"
# These stand in for a version name where a reply came from a teacher model, or from `pawl import`.
TEACHER, IMPORTED = "teacher", "imported"
# The name that stands for no learned prompt.
NO_PLAYBOOK = "p0"
# The user name under which the console posts ratings.
CONSOLE_USER = "pawl-console"
# The prefix of the console's own conversations. In those it rates as a user would, and in others as a reviewer.
PLAYGROUND_PREFIX = "playground-"
# The prefixes of an interaction's id in the Chat Completions API and in the Responses API.
COMPLETION_PREFIX, RESPONSE_PREFIX = "chatcmpl-", "resp_"
# The field of an assistant message that holds the thought before its calls. vLLM passes it on as `reasoning` too.
THOUGHT_FIELD = "reasoning_content"
# This opens a result that its client marked as an error. A chat's `tool` message has no field for that.
CLIENT_TOOL_ERROR = "Error from the tool: "


@dataclass(frozen=True)
class ToolResult:
    """What an MCP server returned for one tool call."""

    call_id: str
    name: str
    content: str
    failed: bool
    seconds: float
    outage: bool = False  # The server was down or too slow, so the failure is not the model's fault.
    images: list[str] = field(default_factory=list)  # As `data:` URLs. `content` has a placeholder for each.


@dataclass
class Step:
    """One engine call: its prompt, the tokens that it sampled, and the results of the MCP tools that it called."""

    base_model: str
    version: str
    revision: str  # A hash of the agent's system prompt, tool schemas and sampling defaults at the time.
    sampling: Json  # The sampling parameters that the engine was sent.
    messages: list[Json]  # In OpenAI's form. The engine got them as `Prompter.fit` made them for the model's template.
    tools: list[Json]
    origin: Literal["sampled", "teacher", "imported"] = "sampled"
    constrained: bool = False  # A grammar may have masked the logits, which renormalises the logprobs.
    logprobs_mode: Literal["raw", "processed"] = "raw"  # Raw ones are from before temperature, penalties and top-p.
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # The sampled tokens, each of which has an entry in `logprobs`.
    logprobs: list[float] = field(default_factory=list)
    usage: Json = field(default_factory=dict)  # The engine's own token counts.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    tool_results: list[ToolResult] = field(default_factory=list)
    finish_reason: str | None = None
    replica: str | None = None  # The engine's address, without any user or password.
    purpose: Literal["act", "summary"] = "act"  # A summary step shortens a history that is too long for the context.
    covers: str | None = None  # A finished summary has a hash of the messages that it replaces.
    lessons: list[str] = field(default_factory=list)  # The ids of the lessons put before the last user message.
    # What else a hosted model sent: its own fields in the `reply` (such as `id` and `model`), the `choice`, the
    # `message` and, by id, the `calls`; the `thought_field` that it uses; its `logprobs`; and the call's `seconds`.
    hosted: Json = field(default_factory=dict)

    @property
    def own_messages(self) -> list[Json]:
        """The prompt's messages without the lessons, which hold other users' words."""
        return without_lessons(self.messages) if self.lessons else self.messages

    @property
    def schemas(self) -> dict[str, Json]:
        """The JSON Schema of each offered tool's arguments, by the tool's name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}

    @property
    def has_output(self) -> bool:
        return bool(self.content.strip() or self.tool_calls)

    def tokens_are_complete(self) -> bool:
        """Whether as many token ids and logprobs were logged as the engine counted."""
        has_prompt = 0 < len(self.prompt_token_ids) == self.usage.get("prompt_tokens")
        return has_prompt and len(self.token_ids) == len(self.logprobs) == self.usage.get("completion_tokens")


def transcript(content: str, tool_calls: list[Json], results: list[ToolResult], thought: str = "") -> list[Json]:
    """The assistant message and the tool messages that a step adds to the next prompt."""
    reply: Json = {"role": "assistant", "content": content}
    if tool_calls:
        # vLLM gives the white space between a thought and a call as content, and a template writes its own.
        reply |= {"content": content if content.strip() else "", "tool_calls": tool_calls}
        if thought.strip():
            reply[THOUGHT_FIELD] = thought.strip()
    return [reply, *map(result_message, results)]


def as_provider_sent(message: Json, thought: str, hosted: Json) -> Json:
    """An assistant message with the fields that its provider added, which some demand back. See `Step.hosted`."""
    sent = without_thought(message) | hosted.get("message", {})
    if "thought_field" in hosted:
        sent[hosted["thought_field"]] = thought
    if calls := hosted.get("calls"):
        sent["tool_calls"] = [call | calls.get(call["id"], {}) for call in message.get("tool_calls", ())]
    return sent if sent.get("tool_calls") else {name: sent[name] for name in sent if name != "tool_calls"}


def without_thought(message: Json) -> Json:
    return {k: v for k, v in message.items() if k != THOUGHT_FIELD} if THOUGHT_FIELD in message else message


def tool_message(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def result_message(result: ToolResult) -> Json:
    parts = [{"type": "text", "text": result.content}, *map(image_part, result.images)]
    return tool_message(result.call_id, parts if result.images else result.content)


def text_of(message: Json) -> str:
    """A message's text. An image or another part appears as its type in brackets."""
    parts = message["content"] or ""
    return parts if isinstance(parts, str) else "\n".join(part.get("text") or f"[{part['type']}]" for part in parts)


def conversation_steps(steps: list[Step]) -> list[Step]:
    """The steps without those that wrote summaries."""
    return [step for step in steps if step.purpose == "act"]


def token_counts(steps: Iterable[Step]) -> tuple[int, int]:
    """The total prompt tokens and completion tokens, as the engine counted them."""
    prompt = completion = 0
    for step in steps:
        prompt += step.usage.get("prompt_tokens", 0)
        completion += step.usage.get("completion_tokens", 0)
    return prompt, completion


@dataclass
class Interaction:
    """One API request and its reply. Its id is the one that the client sees on the completion or the response."""

    id: str
    created: float
    agent: str
    version: str
    revision: str
    key: str  # The name of the API key, never its secret.
    user: str | None
    conversation: str
    parent: str | None = None  # The id of the interaction that this one continues.
    # The client's messages since the parent's reply, or all of them if there is no parent.
    messages: list[Json] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)
    reply: Json = field(default_factory=dict)  # The assistant message that the client got.
    finish_reason: str | None = None
    status: Literal["completed", "aborted", "failed"] = "aborted"
    error: str | None = None
    seconds: float = 0.0
    fingerprint: str | None = None  # A hash of the history up to this reply, by which the next request finds it.
    anchor: str | None = None  # A looser hash, which survives a trimmed history or a changed system prompt.
    caller: str | None = None  # A keyed hash of the request's headers that are forwarded to MCP servers.
    idempotency_key: str | None = None
    pinned: bool = False  # The client named the version, as in `support@v3`.
    canary: str | None = None  # The id of the canary that this conversation is part of, on either arm.
    playbook: str | None = None  # The name of the learned prompt that it got.
    playbook_canary: str | None = None  # The id of the playbook's canary that it is part of, on either arm.
    opted_out: bool = False  # It must not be trained on.
    stored: bool = True  # If false, only its token usage is kept.
    background: bool = False  # A front end sent it for a job of its own, such as writing a title for the chat.
    external_id: str | None = None  # The front end's own id for the reply, by which it can be rated too.
    choice_of: str | None = None  # With `n` above 1, each further choice has the id of the first.
    # The results of tool calls that an earlier interaction made, and that this request approved.
    approved: list[ToolResult] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def steps_targeted(self, target: str, part: str) -> dict[int, Step]:
        """The steps, by index, that feedback with this `target` and `part` is about."""
        return {
            number: step
            for number, step in enumerate(self.steps)
            if step.purpose == "act"
            and (target != "step" or part == str(number))
            and (target != "call" or any(call["id"] == part for call in step.tool_calls))
        }

    @property
    def results(self) -> list[ToolResult]:
        return self.approved + [result for step in self.steps for result in step.tool_results]

    @property
    def ran_tools(self) -> bool:
        return bool(self.results)

    @property
    def saw_images(self) -> bool:
        """If so, its reply may tell what an image showed, and its text alone does not say what was asked."""
        return any(image_urls(step.messages) for step in self.steps)

    @property
    def outage(self) -> bool:
        """Whether the request itself failed, or an MCP server was down or too slow."""
        return self.status == "failed" or any(result.outage for result in self.results)

    @property
    def faulty(self) -> bool:
        """Whether it failed, was cut off or came out empty, or one of its tool calls failed."""
        if self.status == "failed" or self.finish_reason == "length" or any(result.failed for result in self.results):
            return True
        # A reply has calls but no step where an approved call asks the user a question.
        has_output = self.reply.get("tool_calls") or any(step.has_output for step in conversation_steps(self.steps))
        return self.status == "completed" and not has_output


@dataclass(frozen=True)
class ResponseItems:
    """An interaction's input and output items, as the Responses API shows them."""

    settings: Json
    input: list[Json]  # This includes the items of the responses before it.
    output: list[Json]
    user: str | None


@dataclass(frozen=True)
class Feedback:
    """What one rater said about one target. A rater is an API key's name together with a user."""

    interaction: str
    key: str
    user: str | None
    created: float
    source: Literal["user", "implicit", "judge", "import"] = "user"
    target: Literal["conversation", "interaction", "step", "call", "pair"] = "interaction"
    # The step's index, or the tool call's id. In a pair, it is the id of the reply that this one was preferred to.
    # A pair has no rating, and so no approval: both replies may be good, or both bad.
    part: str = ""
    rating: Literal["up", "down"] | None = None
    score: float | None = None  # From 0 to 1.
    comment: str | None = None
    correction: str | Json | None = None  # What the reply should have been, as text or as an assistant message.
    signal: str | None = None  # The signal's name in the config, or a hash of a judge and its rubric.
    # The system that this was copied from, such as Open WebUI. A deletion there is repeated here.
    copied_from: str | None = field(default=None, compare=False)
    # The learner adds these two: the comment's sentiment from 0 to 1, and the model's new reply given it as a hint.
    tone: float | None = field(default=None, compare=False)
    retry: Json | None = field(default=None, compare=False)

    @property
    def approval(self) -> float | None:
        """A number from 0 to 1: the score, or else the thumb, or else 0 for a correction, or else the sentiment."""
        if self.score is not None:
            return self.score
        if self.rating:
            return float(self.rating == "up")
        return self.tone if self.correction is None else 0

    @property
    def is_model_labelled(self) -> bool:
        return self.source == "judge" or self.signal == "next_message" or self.tone is not None


@dataclass(frozen=True)
class Lesson:
    """A right answer or a written rule, which is added to an agent's prompts until its weights have learned it."""

    id: str
    agent: str
    created: float
    changed: float
    request: str | None = None  # The lesson is shown with requests like this one. If None, it is shown with all.
    text: str | None = None  # This is None until the rated interaction has been logged.
    # Its source, unless the operator wrote it: the interaction, the feedback's serial number, and the rater.
    interaction: str | None = None
    feedback: int | None = None
    user: str | None = None
    edited: bool = False  # The operator chose its words, so it is never retired.
    learned_by: str | None = None  # A version that follows the lesson without being shown it.
    # Personal words in `text`, shown only in a prompt that has them already. None if the operator wrote it all.
    details: str | None = None
    screened: bool = False  # The learner has searched it for people's names.

    @property
    def as_shown(self) -> str:
        return f"For {quoted(self.request)}: {self.text}" if self.request else self.text or ""


class VersionState(StrEnum):
    CANDIDATE = "candidate"  # It is trained, but not on its way to traffic.
    REJECTED = "rejected"  # It failed the offline gate.
    PASSED = "passed"  # It passed the offline gate, and is next in line for traffic.
    SHADOW = "shadow"  # It answers a teacher's requests again, unseen, to be compared with it.
    STAGED = "staged"  # It gets traffic once an engine has reproduced its probe.
    CANARY = "canary"  # It answers a share of conversations, beside the live version.
    LIVE = "live"  # It answers the agent's requests.
    RETIRED = "retired"  # It had traffic, and gave way to another version.
    ROLLED_BACK = "rolled_back"  # It had traffic, and the gate or the operator withdrew it.
    REFUSED = "refused"  # No engine could load it and reproduce its probe.
    ERASED = "erased"  # It descended from erased data, and its files are gone.


@dataclass(frozen=True)
class Probe:
    """Fixed prompts, and the logprobs of some next tokens with the adapter and with the base model alone.

    An engine must reproduce the difference before it serves a version, which shows that it really applies the adapter.
    A probe of format 1 has only the first four fields: its logprobs are the highest after `prompt_token_ids`, sorted.
    """

    # An engine lists only this many tokens, so on both sides a lower logprob is raised to the last of theirs.
    TOP_LOGPROBS: ClassVar[int] = 20

    messages: list[Json]
    # The messages, as the learner rendered them on the day.
    prompt_token_ids: list[int]
    # For `token_ids`, row after row.
    logprobs: list[float]
    base_logprobs: list[float]
    prompts: list[list[int]] = field(default_factory=list)
    # The same number of tokens for each of `prompts`.
    token_ids: list[list[int]] = field(default_factory=list)
    # Runs of `prompt_token_ids` that come in this order on any date, and with any template arguments.
    rendered_runs: list[list[int]] = field(default_factory=list)
    # Whether the learner's base model was rounded to 4 bits, and so is not quite the one that is served.
    four_bit: bool = False

    @property
    def effect(self) -> float:
        return logprob_distance(self.logprobs, self.base_logprobs)


def logprob_distance(logprobs: list[float], others: list[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(logprobs, others, strict=True))


@dataclass(frozen=True)
class Version:
    """One trained LoRA adapter of an agent. Its name (`v1`, `v2`, ...) is never reused, nor its weights changed."""

    agent: str
    name: str
    parent: str  # The version whose weights its training started from.
    state: VersionState
    # The name of its folder, and of the LoRA on an engine. It is partly random, so it never meets a stale cache.
    adapter: str
    base_model: str
    revision: str
    recipe: str  # The name of the training recipe, such as "thumbs".
    evidence: Json  # What was measured in training and by the offline gate.
    probe: Probe
    run: str  # The id of the run that trained it.
    created: float
    reason: str | None = None  # Why it is not live.
    replaced: str | None = None  # The version that was live before it, which a rollback returns to.
    erase_by: float | None = None  # It descends from erased data, and must be deleted by this time.
    doomed: bool = False  # A successor is being trained without that data, and this is deleted once it is not live.
    pruned: bool = False  # Its files were deleted because of its age.
    asked_for: float | None = None  # Roughly when a client last named it, which puts off pruning.

    @property
    def has_files(self) -> bool:
        return not self.pruned and self.state is not VersionState.ERASED


@dataclass(frozen=True)
class Canary:
    """A trial in which a version answers a `share` of conversations, and the live version answers the rest."""

    id: str
    agent: str
    version: str
    share: float
    started: float
    challenge: bool = False  # The version is an earlier one, tried again because the live one seems to be worse.
    # For a student that takes over from its teacher by parts: by kind of step, the confidence that it needs to answer.
    # Its `share` is then of the requests that it is sure of.
    thresholds: dict[str, float] | None = None
    # The ids of the canaries of the students that it directly follows, whose ratings count with its own.
    follows: list[str] = field(default_factory=list)
    by_operator: bool = False  # The operator asked for it, so only ratings can promote it.

    @property
    def by_parts(self) -> bool:
        return self.thresholds is not None


@dataclass(frozen=True)
class PlaybookItem:
    """A rule; an example, with its `request`; or a tagged `request`, whose arguments are JSON in `text`."""

    id: str  # It begins with the item's kind.
    scope: str  # A tool's name and a hash of its schema, for only the requests that offer it. If empty, for all.
    request: str | None
    text: str
    sources: dict[int, str]  # The feedback that it was drawn from: each serial number, with its interaction's id.

    @property
    def kind(self) -> str:
        return self.id.partition("_")[0]

    @property
    def tool(self) -> str:
        return self.scope.rpartition(" ")[0]

    @property
    def as_lesson(self) -> Lesson:
        """Prompts carry it as they do a lesson, so whatever leaves lessons out leaves it out too."""
        return Lesson(self.id, "", 0, 0, self.request, self.text)


@dataclass(frozen=True)
class Playbook:
    """One learned prompt of an agent (`p1`, `p2`, ...). It has a version's states, whichever weights serve."""

    agent: str
    name: str
    parent: str
    state: VersionState
    created: float
    scopes: dict[str, str]  # The ids of its items in order, each with its scope.
    evidence: Json
    reason: str | None = None  # Why it is in its state.
    replaced: str | None = None  # The playbook that was live before it.
    # Its latest canary's id, share of conversations and start.
    canary: str | None = None
    share: float = 0
    started: float = 0


@dataclass(frozen=True)
class Decision:
    """A log entry for what the gate or the operator did with a version, such as "promoted" or "rolled_back"."""

    id: str
    created: float
    agent: str
    version: str
    action: str
    reason: str
    evidence: Json

    @property
    def text(self) -> str:
        return f"{self.agent}@{self.version}, {self.action.replace('_', ' ')}: {self.reason}"


@dataclass(frozen=True)
class Run:
    """One training job for one agent. It ends with a new `version`, or with the `reason` why there is none."""

    id: str
    agent: str
    status: Literal["queued", "running", "done", "skipped", "failed"]
    trigger: Literal["request", "schedule"]
    created: float
    finished: float | None = None
    version: str | None = None
    reason: str | None = None
    metrics: Json = field(default_factory=dict)
