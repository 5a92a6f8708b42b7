"""What a check finds, and the rule for when a loss counts."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto

from prefixbench.core.messages import Json

FORMAT_VERSION = 1
# A case loses much when it loses more than both of these. llama.cpp saves no state within 64 tokens of the last one.
SLIGHT_TOKENS = 72
SLIGHT_SHARE = 0.1


class Name(StrEnum):
    GROWING_CONVERSATION = auto()
    CHAT_WITHOUT_TOOLS = auto()
    OWN_REPLY = auto()
    TOOL_LOOP = auto()
    TURN_AFTER_REASONING = auto()
    TOOL_LOOP_WITHOUT_REASONING = auto()
    TURN_AFTER_TOOLS = auto()
    SIDE_CALL = auto()
    TWO_CONVERSATIONS = auto()
    LATE_SYSTEM_MESSAGE = auto()
    FORK = auto()
    MESSAGES_API = auto()
    RESPONSES_API = auto()
    LONG_PROMPT = auto()


class Outcome(StrEnum):
    KEPT = auto()
    LOST = auto()
    REFUSED = auto()  # the server or the template does not take such a request
    UNSURE = auto()  # noise hid the answer, or the prompts were too short
    NOT_TRIED = auto()


class Evidence(StrEnum):
    COUNTS = auto()
    TIMING = auto()


def slight_tokens(expected_tokens: int) -> float:
    """Gives the largest loss that is not much."""
    return max(SLIGHT_TOKENS, SLIGHT_SHARE * expected_tokens)


def outcome_of(expected_tokens: int, got_tokens: int) -> Outcome:
    lost_tokens = expected_tokens - got_tokens
    loses_most = lost_tokens > expected_tokens / 2  # of a prompt so short that all of it would be a slight loss
    return Outcome.LOST if loses_most or lost_tokens > slight_tokens(expected_tokens) else Outcome.KEPT


@dataclass(frozen=True)
class Case:
    name: Name
    outcome: Outcome
    expected_tokens: int | None = None  # what a cache reuses when nothing is rewritten or forgotten
    got_tokens: int | None = None
    what: str = ""  # what happened, in a sentence
    fix: str = ""
    option: Json | None = None  # the template option that was seen to cure it
    rewritten_tokens: int | None = None  # of the earlier prompt, from the template's first change on
    before: str = ""  # the text at that change
    after: str = ""

    @property
    def ok(self) -> bool | None:
        return {Outcome.KEPT: True, Outcome.LOST: False}.get(self.outcome)

    def as_json(self) -> Json:
        return {"name": self.name, "ok": self.ok} | asdict(self)


def all_ok(cases: list[Case]) -> bool | None:
    """Gives None where no case lost much, yet the evidence is incomplete. A refused request loses no cache."""
    outcomes = {case.outcome for case in cases}
    if Outcome.LOST in outcomes:
        return False
    if Outcome.KEPT not in outcomes or outcomes & {Outcome.UNSURE, Outcome.NOT_TRIED}:
        return None
    return True


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float
    total_s: float


@dataclass(frozen=True)
class Speed:
    depth_tokens: int  # those that were cached before the measured ones
    tokens_per_s: float


@dataclass
class ServerCheck:
    engine: str
    model: str
    caching: bool | None = None
    evidence: Evidence = Evidence.COUNTS
    reason: str = ""  # the evidence for `caching`, in a sentence
    block_tokens: int | None = None
    context_tokens: int | None = None
    rolls_back: bool | None = None
    cuts_prompts: bool | None = None
    cases: list[Case] = field(default_factory=list)
    prefill: list[Speed] = field(default_factory=list)
    decode_tokens_per_s: float | None = None
    timings: list[Timing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool | None:
        verdict = all_ok(self.cases)
        return verdict if self.caching or verdict is False else self.caching

    def as_json(self) -> Json:
        cases = [case.as_json() for case in self.cases]
        return {"prefixbench_check": FORMAT_VERSION, "ok": self.ok} | asdict(self) | {"cases": cases}


class Order(StrEnum):
    SYSTEM_FIRST = auto()
    TOOLS_FIRST = auto()
    NO_TOOLS = auto()


class LateSystem(StrEnum):
    IN_PLACE = auto()
    MOVED = auto()
    DROPPED = auto()
    REFUSED = auto()


@dataclass
class TemplateCheck:
    template: str
    model: str | None = None
    kind: str | None = None  # of the model
    engine: str | None = None  # whose cache model gave the costs
    approximate: bool = True  # tokens were counted without the model's tokenizer
    error: str | None = None  # why nothing could be rendered
    order: Order | None = None
    writes_date: bool | None = None
    late_system: LateSystem | None = None
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool | None:
        return all_ok(self.cases)

    def as_json(self) -> Json:
        cases = [case.as_json() for case in self.cases]
        return {"prefixbench_check": FORMAT_VERSION, "ok": self.ok, **vars(self), "cases": cases, "timings": []}


@dataclass
class FolderCheck:
    templates: list[TemplateCheck]

    @property
    def cases(self) -> list[Case]:
        return [case for template in self.templates for case in template.cases]

    @property
    def ok(self) -> bool | None:
        verdicts = {template.ok for template in self.templates}
        if False in verdicts:
            return False
        return None if None in verdicts else True

    def as_json(self) -> Json:
        templates = [template.as_json() for template in self.templates]
        cases = [{"template": each["template"], **case} for each in templates for case in each.pop("cases")]
        return {"prefixbench_check": FORMAT_VERSION, "ok": self.ok, "templates": templates, "cases": cases}


Check = ServerCheck | TemplateCheck | FolderCheck
