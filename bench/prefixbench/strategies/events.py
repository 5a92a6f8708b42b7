"""The words in which a strategy reports what it did. Their values are stored in events.jsonl."""

from dataclasses import dataclass
from enum import StrEnum, auto


class EventKind(StrEnum):
    COMPACTION = auto()
    EVICTION = auto()
    LOOKUP = auto()


class EventPath(StrEnum):
    """The way in which the work was done, or why it was not."""

    WARM = auto()
    COLD = auto()
    FALLBACK = auto()
    FIXED = auto()
    BULLETS = auto()
    TRUNCATED = auto()
    ARCHIVED = auto()
    KEEP_LAST_N = auto()
    RULE = auto()
    MODEL = auto()
    SCRIPTED = auto()
    SCRIPTED_FALLBACK = "scripted fallback"
    FAILED = auto()
    CANCELLED = auto()
    RECOVERY = auto()
    RE_READ = "re-read"


class Fault(StrEnum):
    """Why a path could not be taken."""

    PROVIDER_ERROR = auto()
    CONTENT_REQUIRED = auto()
    INVALID_JSON = auto()
    NO_SUMMARY = auto()
    NOT_SHORTER = auto()
    NO_CAPTURE = auto()
    HISTORY_CHANGED = auto()
    CAPACITY = auto()
    NOTE_CUT_OFF = "gate:finish_not_stop"
    NOTE_CALLS_TOOL = "gate:tool_call"
    NOTE_REFUSED = "gate:refusal"
    NOTE_EMPTY = "gate:content_required"
    NOTE_TOO_LONG = "gate:byte_bound"
    NOTE_HAS_MARKER = "gate:carrier_marker"
    HEADING_MISSING = "gate:heading_missing"
    HEADING_REPEATED = "gate:heading_repeated"
    HEADING_ORDER = "gate:heading_order"
    TEXT_BEFORE_HEADINGS = "gate:heading_preamble"
    SECTION_EMPTY = "gate:section_empty"
    LAST_LINE_MISSING = "gate:no_end"


@dataclass(frozen=True)
class WrittenSummary:
    text: str
    path: EventPath
    reason: str | None = None  # for people: why the paths before this one failed


@dataclass(frozen=True)
class TaskCheck:
    """How the list of tasks was brought up to date."""

    path: EventPath
    reason: str | None = None
