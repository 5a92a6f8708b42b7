"""Plain words for the names that a report shows. docs/glossary.md repeats the terms, strategies and workloads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from prefixbench.core.errors import several


class StrategyWords(NamedTuple):
    subject: str  # it can begin a sentence: "a clock in the system prompt"
    does: str  # it can follow the name: "ends the system prompt with the time"


TERMS = {
    "Prefix cache": "the server's memory of earlier prompts; it serves a new prompt up to the first token that differs",
    "Miss": "tokens that were sent before, and that the server computed again",
    "Uncached tokens": "prompt tokens that the server had to compute",
    "TTFT": "the time from sending a request to the first token that the model generates",
    "Wait": "a conversation's TTFTs, plus all the time for which its strategy held a turn up",
    "Turn": "one request of a conversation, with its reply",
    "Strategy": "the way in which an agent turns its history into the next prompt",
    "Workload": "the conversations that a run plays",
    "Arm": "one strategy with one choice of settings",
    "Baseline": "the arm with which another is compared; as a rule, that of the first strategy",
    "Case": "a named part of a run, with an answer of its own",
    "Sweep": "a list of values for a setting, each of which gets its own arms",
    "Round": "a part of a run in which the arms take turns to play the same conversation",
    "Repeat": "one play of all of an arm's conversations, from an empty cache",
    "Fact": "a detail of an earlier turn, such as a name or a number, that the last prompt should still hold",
    "Compaction": "shortening the history, most often by putting a summary in place of old turns",
    "Ledger": "the account that splits each prompt into cached, new and missed tokens, with the cause of each miss",
    "Chat template": "the model's rule for turning messages and tools into one text",
    "Slot": "one of llama.cpp's places for a cached conversation",
    "Replica": "one copy of the server, with a cache of its own",
    "Weightless": "an empty stand-in for a model; its token counts hold, but not its times or answers",
    "Scripted": "taken from the workload, and not written by a model",
    "Simulated": "predicted by a model of the cache, with no server",
}
STRATEGIES = {
    "as_recorded": StrategyWords("the agent as it is", "sends the agent's own requests unchanged"),
    "correct": StrategyWords("only appending to the prompt", "only appends to the prompt"),
    "dynamic_system": StrategyWords("a clock in the system prompt", "puts a clock in the system prompt"),
    "shuffled_tools": StrategyWords("listing the tools in a changing order", "lists the tools in a changing order"),
    "dynamic_profile": StrategyWords("a counter in front of the history", "puts a counter in front of the history"),
    "sliding_window": StrategyWords("dropping the oldest messages", "sends only the task and the newest messages"),
    "text_format": StrategyWords("sending the history as one text", "sends the history as one message of text"),
    "stabilize": StrategyWords("a fixed system prompt", "keeps the system prompt and the order of tools fixed"),
    "log_values": StrategyWords("a fixed system prompt", "moves changing values to the newest message"),
    "reduce": StrategyWords("shortening tool output", "shortens long tool output"),
    "evict": StrategyWords("dropping finished tasks", "drops finished tasks"),
    "keep_last_n": StrategyWords("dropping old turns", "drops old turns once the prompt is long"),
    "summary": StrategyWords("summarising old turns", "replaces old turns with one summary"),
    "warm_compaction": StrategyWords("summarising on the cached prompt", "summarises on top of the cached prompt"),
    "warm_bypassed": StrategyWords("summarising with the cache off", "summarises with the cache off, as a control"),
    "warm_wrong_slot": StrategyWords("summarising on another slot", "summarises on another slot, as a control"),
    "cold_compaction": StrategyWords("summarising in a new request", "summarises in a new, uncached request"),
    "lcm_compaction": StrategyWords("a chain of summaries", "keeps a chain of summaries and archives the rest"),
    "idle_compaction": StrategyWords("compacting in pauses", "archives old tool output during pauses"),
    "prewarm": StrategyWords("filling the cache in pauses", "fills the cache during pauses"),
    "repair": StrategyWords("repairing the requests", "undoes the changes that break the cache"),
    "tokenpilot": StrategyWords(
        "trimming the prompt", "shortens tool output, drops finished tasks and keeps the system prompt fixed"
    ),
    "keepwarm": StrategyWords("working in pauses", "shortens tool output, and compacts and fills the cache in pauses"),
}
WORKLOADS = {
    "react": "an agent that works on one task, with a tool call in each turn",
    "tasks": "an agent that is given several tasks, whose tools print much",
    "recall": "a long chat with facts to remember",
    "log": "a replay of recorded requests",
    "agent": "a live file agent, which the model steers",
    "command": "your own agent, run on its tasks",
}
CAUSES = {
    "first_request": "A new conversation began almost like an earlier one",
    "append": "The messages only grew",
    "volatile_value": "A clock, id or counter changed",
    "system_changed": "The system prompt changed",
    "tools_reordered": "The tools came in another order",
    "tools_changed": "The set of tools changed",
    "history_dropped": "Old messages were removed",
    "history_edited": "An old message was changed",
    "history_moved": "Text moved to another place",
    "compaction": "Old messages were replaced by a summary",
    "option_changed": "An option of the request changed",
    "reasoning_dropped": "The model's reasoning was not sent back",
    "formatting": "White space or the spelling of JSON changed",
    "template": "The chat template rewrote earlier text",
    "rounding": "The server caches only whole blocks",
    "evicted": "The cache was full",
    "slot_overwritten": "Another conversation took the slot",
    "routed": "The request went to another replica or slot",
    "no_checkpoint": "The model had no saved state to go back to",
    "in_flight": "The same text was still being computed",
    "caching_off": "The prefix cache is off",
    "model_reloaded": "The server loaded the model again",
    "truncated": "The server cut the prompt",
    "unexplained": "The server reused less, for no known reason",
}
SETTINGS = {
    "load.concurrency": "conversations in progress at once",
    "load.pause_s": "the pause before each turn, in seconds",
    "load.pin_slots": "whether each conversation stays on one llama.cpp slot",
    "load.rate_per_s": "conversations that start each second",
    "load.side_per_s": "unrelated requests each second",
    "server.cache_tokens": "how many tokens the cache holds",
    "server.caching": "whether the prefix cache is on",
    "server.engine": "the server program",
    "server.host_cache_mib": "main memory for prompts that leave a slot",
    "server.model": "the model that the server runs",
    "server.routing": "what picks a request's replica: a rotation, its conversation (sticky) or its text",
    "strategies.batch_turns": "user turns between two checks for finished tasks",
    "strategies.signal": "what decides that a finished task is no longer needed",
    "workload.host": "how often clocks and ids in the agent's system prompt change (clean: never)",
    "workload.need_rate": "how often a turn needs a detail of earlier tool output",
    "workload.noise": "the share of tool output that is of no use",
    "workload.order": "whether like tasks follow each other",
}
# Choices that can be advised in plain words, by the way a config writes them.
CHOICES = {
    "load.pin_slots=true": "Keep each conversation on one slot",
    "load.pin_slots=false": "Let the server choose the slots",
    "server.caching=true": "Have the prefix cache on",
    "server.routing=sticky": "Send each conversation to one replica",
    "server.routing=cache_aware": "Route each request to the replica that has its text",
}


def what_it_does(strategy: str) -> str:
    """Explains a strategy's name, which may join several with `+`."""
    parts = [STRATEGIES[part].does if part in STRATEGIES else f"runs your {part}" for part in strategy.split("+")]
    return ", then ".join(parts)


def what_workload_is(kind: str) -> str:
    return WORKLOADS.get(kind, f"a workload of the kind {kind}")


def cause_in_words(cause: str) -> str:
    return f"{CAUSES[cause]} ({cause})" if cause in CAUSES else cause


def short_key(key: str) -> str:
    return key.rpartition(".")[2]


def setting(key: str, value: Any) -> str:
    """Writes a setting as a config would."""
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"


def circumstances(settings: Mapping[str, Any]) -> str:
    """Words some settings so that they can follow "with" or "from"."""
    phrases = []
    for key, value in settings.items():
        if key == "load.concurrency" and isinstance(value, int):
            phrases.append(f"{several(value, 'conversation')} at once")
        elif key == "load.pause_s" and isinstance(value, int | float):
            phrases.append(f"a pause of {value:g} s" if value else "no pause")
        elif key == "server.cache_tokens" and isinstance(value, int):
            phrases.append(f"a cache of {several(value, 'token')}")
        elif key == "server.model":
            phrases.append(f"the model {value}")
        else:
            phrases.append(setting(short_key(key), value))
    return " and ".join(phrases)
