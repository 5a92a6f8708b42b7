"""The ways in which servers differ when they turn another API's request into chat messages.

Each engine's facts hold its rules, which follow its converter for models with a Jinja template.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from prefixbench.core.messages import ReasoningKey

_PROBE = "a late system message"


class Billing(Enum):
    """What becomes of Claude Code's billing header, whose hash changes with each request."""

    KEPT = auto()
    DROPPED = auto()
    MADE_CONSTANT = auto()


class LateSystem(Enum):
    """Where a system message among the others goes, if the template cannot render it in place."""

    IN_PLACE = auto()
    TOP = auto()
    PREVIOUS_MESSAGE = auto()


class ResultOrder(Enum):
    """The order of the text and the tool results that share one user message."""

    AS_SENT = auto()
    RESULTS_FIRST = auto()
    TEXT_FIRST = auto()


class Developer(Enum):
    """What becomes of a `developer` message."""

    KEPT = auto()
    SYSTEM = auto()
    SYSTEM_AT_TOP = auto()  # unless the template names the role
    LABELLED_SYSTEM = auto()  # and at the top, if the template cannot render it in place


@dataclass(frozen=True)
class MessagesRules:
    """How a server reads Anthropic's Messages. The defaults keep all that was sent, in its place."""

    system_separator: str = "\n"
    billing: Billing = Billing.KEPT
    late_system: LateSystem = LateSystem.IN_PLACE
    obeys_clear_at: bool = False
    thinking_separator: str = "\n"
    result_order: ResultOrder = ResultOrder.AS_SENT
    result_separator: str | None = "\n"  # between the texts of one tool result; with None they stay parts
    result_images_apart: bool = False  # in a user message after the tool's
    compact_arguments: bool = False
    ascii_arguments: bool = False
    obeys_tool_changes: bool = True
    keeps_server_tools: bool = True  # those with no schema, such as web search
    effort_without_thinking: str | None = None
    switches_thinking: bool = True


@dataclass(frozen=True)
class ResponsesRules:
    """How a server reads OpenAI's Responses. The defaults keep all that was sent, in its place."""

    developer: Developer = Developer.KEPT
    reasoning_sources: tuple[str, ...] = ("content", "summary")  # the first that has text is used
    first_reasoning_part_only: bool = False
    first_reply_part_only: bool = False
    joins_replies: bool = True  # two assistant texts in a row make one message
    result_separator: str | None = None  # between the texts of one tool result; with None they stay parts
    keeps_custom_tools: bool = True
    describes_grammar: bool = False  # of a custom tool
    flattens_namespaces: bool = True  # otherwise their tools are skipped
    effort_switches_thinking: bool = False


@dataclass(frozen=True)
class Rules:
    messages: MessagesRules = MessagesRules()
    responses: ResponsesRules = ResponsesRules()
    reasoning_key: ReasoningKey = "reasoning_content"
    ignored_options: tuple[str, ...] = ()
    checks_late_system_is_shown: bool = False  # otherwise only a template's error counts


AS_SENT = Rules()


def names_developer(template: str | None) -> bool:
    return template is not None and ('"developer"' in template or "'developer'" in template)


def is_strict(template: str | None, rules: Rules) -> bool:
    """Tells whether the server finds that its template takes no late system message. An unknown one is lenient."""
    if template is None:
        return False
    rendered = _render_probe(template)
    return rendered is None or (rules.checks_late_system_is_shown and _PROBE not in rendered)


@lru_cache(maxsize=8)
def _render_probe(template: str) -> str | None:
    """Renders a late system message as vLLM and SGLang do at start-up, with none of the usual template functions."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    turns = (("system", "t"), ("user", "t"), ("system", _PROBE), ("user", "t"))
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        return environment.from_string(template).render(messages=messages, add_generation_prompt=False)
    except Exception:  # a template is a program, and may fail in any way
        return None
