"""The reasons for which a prefix is lost."""

from enum import StrEnum, auto


class Cause(StrEnum):
    """How a request relates to the one before it."""

    FIRST_REQUEST = auto()
    APPEND = auto()
    VOLATILE_VALUE = auto()
    SYSTEM_CHANGED = auto()
    TOOLS_REORDERED = auto()
    TOOLS_CHANGED = auto()
    HISTORY_DROPPED = auto()
    HISTORY_EDITED = auto()
    HISTORY_MOVED = auto()
    COMPACTION = auto()
    OPTION_CHANGED = auto()
    REASONING_DROPPED = auto()
    FORMATTING = auto()
    TEMPLATE = auto()


class ServerCause(StrEnum):
    """Why a server reused less than the request allowed."""

    ROUNDING = auto()
    EVICTED = auto()
    SLOT_OVERWRITTEN = auto()
    ROUTED = auto()
    NO_CHECKPOINT = auto()
    IN_FLIGHT = auto()
    CACHING_OFF = auto()
    MODEL_RELOADED = auto()
    TRUNCATED = auto()
    UNEXPLAINED = auto()


class Detail(StrEnum):
    """A case of a cause that needs a fix of its own."""

    BILLING_HASH = auto()
    ACROSS_CONVERSATIONS = auto()
    LINES_REORDERED = auto()
    CONTEXT_REBUILT = auto()  # text in front of the history is written anew
    IMAGE = auto()
    REPLY_ALTERED = auto()
    TOOL_CHOICE = auto()
    CACHE_NAMESPACE = auto()
    TEMPLATE_DATE = auto()
    TEMPLATE_MOVES_TOOLS = auto()
    TEMPLATE_DROPS_REASONING = auto()
    TEMPLATE_HAS_PRESERVE_THINKING = auto()
    TEMPLATE_HAS_CLEAR_THINKING = auto()
    REQUEST_BYPASSES_CACHE = auto()
    WINDOW_MAY_BE_KEPT = auto()  # the model may have sliding windows, and the server does not keep them whole
    SIDE_REQUEST = auto()


class Agent(StrEnum):
    """An agent whose own settings are known."""

    AIDER = auto()
    OPENCODE = auto()
    QWEN_CODE = auto()
