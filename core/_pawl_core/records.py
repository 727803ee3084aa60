"""The records that the gateway and the learner share. `docs/architecture.md` defines the words."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from statistics import fmean
from typing import Any, Literal, TypeAlias

from _pawl_core.lesson_prompt import quoted, without_lessons

Json: TypeAlias = dict[str, Any]

BASE = "base"
# In place of a version's name, for replies that no weights of Pawl's gave.
TEACHER, IMPORTED = "teacher", "imported"
# The user as whom the console rates.
CONSOLE = "pawl-console"
# How its playground's conversations are named. There it rates as a user would, and elsewhere as a reviewer.
PLAYGROUND = "playground-"
# How an interaction's id begins, in each dialect.
COMPLETION, RESPONSE = "chatcmpl-", "resp_"


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    name: str
    content: str
    failed: bool
    seconds: float
    # Its server was gone or too slow, which is no fault of the model's.
    outage: bool = False


@dataclass
class Step:
    """One engine call, and the server tools that it led to."""

    base_model: str
    version: str
    revision: str
    sampling: Json
    messages: list[Json]
    tools: list[Json]
    origin: Literal["sampled", "teacher", "imported"] = "sampled"
    constrained: bool = False
    logprobs_mode: Literal["raw", "processed"] = "raw"
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    # The engine's own counts, against which the ids above are checked.
    usage: Json = field(default_factory=dict)
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    tool_results: list[ToolResult] = field(default_factory=list)
    finish_reason: str | None = None
    # The engine's address, without any user or password.
    replica: str | None = None
    purpose: Literal["act", "summary"] = "act"
    # For a finished summary: a hash of the messages that it stands for.
    covers: str | None = None
    # The ids of those that its last user message begins with.
    lessons: list[str] = field(default_factory=list)

    @property
    def own_messages(self) -> list[Json]:
        """Without the lessons, which are other users' words."""
        return without_lessons(self.messages) if self.lessons else self.messages

    @property
    def schemas(self) -> dict[str, Json]:
        """Of the arguments of each tool that was offered, by its name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}

    def tokens_are_complete(self) -> bool:
        return 0 < len(self.prompt_token_ids) == self.usage.get("prompt_tokens") and len(self.token_ids) == len(
            self.logprobs
        ) == self.usage.get("completion_tokens")


def transcript(content: str, tool_calls: list[Json], results: list[ToolResult]) -> list[Json]:
    """The messages that a step adds to the next prompt."""
    reply: Json = {"role": "assistant", "content": content}
    if tool_calls:
        reply["tool_calls"] = tool_calls
    return [reply, *(tool_message(result.call_id, result.content) for result in results)]


def tool_message(call_id: str, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def text_of(message: Json) -> str:
    """With each image or other part as its kind in brackets."""
    said = message["content"] or ""
    return said if isinstance(said, str) else "\n".join(part.get("text") or f"[{part['type']}]" for part in said)


def conversation_steps(steps: list[Step]) -> list[Step]:
    """The steps that are part of the conversation, which a summary is not."""
    return [step for step in steps if step.purpose == "act"]


def tokens_of(steps: Iterable[Step]) -> tuple[int, int]:
    """Of their prompts and of their replies, by the engine's count."""
    prompt = completion = 0
    for step in steps:
        prompt += step.usage.get("prompt_tokens", 0)
        completion += step.usage.get("completion_tokens", 0)
    return prompt, completion


@dataclass
class Interaction:
    """One API request and its reply."""

    id: str
    created: float
    agent: str
    version: str
    revision: str
    key: str
    user: str | None
    conversation: str
    parent: str | None = None
    # The client's messages since the parent's reply; all of them where there is no parent.
    messages: list[Json] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)
    reply: Json = field(default_factory=dict)
    finish_reason: str | None = None
    status: Literal["completed", "aborted", "failed"] = "aborted"
    error: str | None = None
    seconds: float = 0.0
    # A hash of the history that a client will send to continue from this reply.
    fingerprint: str | None = None
    # A looser one, which holds where that history is trimmed or its system prompt changes.
    anchor: str | None = None
    # A keyed hash of the headers that its request had for MCP servers.
    caller: str | None = None
    idempotency_key: str | None = None
    # The client named the version.
    pinned: bool = False
    # The canary in which its conversation was drawn for one arm or the other.
    canary: str | None = None
    opted_out: bool = False
    # False: only its usage is kept.
    stored: bool = True
    # A front end's own job, such as a title for the chat.
    background: bool = False
    external_id: str | None = None
    # Where a request asked for several choices: the first, of which this is another.
    choice_of: str | None = None
    # The results of calls that an earlier interaction made, and this request approved.
    approved: list[ToolResult] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def targeted(self, target: str, part: str) -> dict[int, Step]:
        """By number, the steps that such feedback is about."""
        return {
            number: step
            for number, step in enumerate(self.steps)
            if step.purpose == "act"
            and (target != "step" or part == str(number))
            and (target != "call" or any(call["id"] == part for call in step.tool_calls))
        }

    @property
    def results(self) -> list[ToolResult]:
        results = list(self.approved)
        for step in self.steps:
            results += step.tool_results
        return results

    @property
    def ran_tools(self) -> bool:
        return bool(self.results)

    @property
    def outage(self) -> bool:
        return self.status == "failed" or any(map(_is_outage, self.results))

    @property
    def faulty(self) -> bool:
        """It failed, was cut off or came out empty, or one of its tool calls failed."""
        if self.status == "failed" or self.finish_reason == "length" or any(map(_has_failed, self.results)):
            return True
        return self.status == "completed" and not any(map(_did_something, conversation_steps(self.steps)))


_is_outage, _has_failed = attrgetter("outage"), attrgetter("failed")


def _did_something(step: Step) -> bool:
    return bool(step.content.strip() or step.tool_calls)


@dataclass(frozen=True)
class ResponseItems:
    """An interaction as the Responses API shows it."""

    settings: Json
    # With those of the responses before it.
    input: list[Json]
    output: list[Json]
    user: str | None


@dataclass(frozen=True)
class Feedback:
    """One rater's opinion of one target. The rater is a key and a user."""

    interaction: str
    key: str
    user: str | None
    created: float
    source: Literal["user", "implicit", "judge", "import"] = "user"
    target: Literal["conversation", "interaction", "step", "call"] = "interaction"
    # The step's number or the call's id, for those targets.
    part: str = ""
    rating: Literal["up", "down"] | None = None
    score: float | None = None
    comment: str | None = None
    correction: str | Json | None = None
    # For an implicit one, its name in `signals`. For a judge's, a hash of the judge and the rubric.
    signal: str | None = None
    # The system that it is a copy from, and whose deletions it follows.
    copied_from: str | None = field(default=None, compare=False)
    # The learner's notes on the comment: the approval that its tone shows, and what the model did with it as a hint.
    tone: float | None = field(default=None, compare=False)
    retry: Json | None = field(default=None, compare=False)

    @property
    def approval(self) -> float | None:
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
    id: str
    agent: str
    created: float
    changed: float
    # It is shown with requests like this one; without one, with all.
    request: str | None = None
    # None until its interaction has been logged.
    text: str | None = None
    # Where it comes from, unless the operator wrote it: the feedback's serial number, and its rater.
    interaction: str | None = None
    feedback: int | None = None
    user: str | None = None
    edited: bool = False
    # A version that does as it says without being told.
    learned_by: str | None = None
    # The words of its text that a reader sees only if they have them already, and whether a model looked for names.
    # None in a lesson that is all the operator's.
    details: str | None = None
    screened: bool = False

    @property
    def as_shown(self) -> str:
        return f"For {quoted(self.request)}: {self.text}" if self.request else self.text or ""


class VersionState(StrEnum):
    CANDIDATE = "candidate"  # trained, and not on its way to traffic
    REJECTED = "rejected"  # by the offline gate
    PASSED = "passed"  # the offline gate, and is next in line for traffic
    STAGED = "staged"  # gets traffic once an engine has reproduced its probe
    CANARY = "canary"
    LIVE = "live"
    RETIRED = "retired"
    ROLLED_BACK = "rolled_back"
    REFUSED = "refused"  # by the engine
    ERASED = "erased"


@dataclass(frozen=True)
class Probe:
    """A fixed prompt, and the highest logprobs of its first reply token with and without the adapter."""

    messages: list[Json]
    prompt_token_ids: list[int]
    logprobs: list[float]
    base_logprobs: list[float]

    @property
    def effect(self) -> float:
        return logprob_distance(self.logprobs, self.base_logprobs)


def logprob_distance(logprobs: list[float], others: list[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(logprobs, others, strict=True))


@dataclass(frozen=True)
class Version:
    agent: str
    name: str
    parent: str
    state: VersionState
    # The adapter's folder and its name on an engine. Random in part, so no engine can have cached another under it.
    adapter: str
    base_model: str
    revision: str
    recipe: str
    evidence: Json
    probe: Probe
    run: str
    created: float
    # Why it is not live.
    reason: str | None = None
    # The version that it took over from, which a rollback returns to.
    replaced: str | None = None
    # It descends from erased data, and is deleted by then.
    erase_by: float | None = None
    # A clean successor is being trained, and it is deleted as soon as it is not live.
    doomed: bool = False
    # Its files were deleted for their age.
    pruned: bool = False
    # About when it was last asked for by name.
    asked_for: float | None = None

    @property
    def has_files(self) -> bool:
        return not self.pruned and self.state is not VersionState.ERASED


@dataclass(frozen=True)
class Canary:
    """A version's trial beside the live one."""

    id: str
    agent: str
    version: str
    share: float
    started: float
    # The version is an earlier one, which the live version seems to have fallen behind.
    challenge: bool = False


@dataclass(frozen=True)
class Decision:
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
    id: str
    agent: str
    status: Literal["queued", "running", "done", "skipped", "failed"]
    trigger: Literal["request", "schedule"]
    created: float
    finished: float | None = None
    version: str | None = None
    reason: str | None = None
    metrics: Json = field(default_factory=dict)
