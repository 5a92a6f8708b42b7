"""What to change, for each cause, agent and engine."""

from prefixbench.core.causes import Agent, Cause, Detail, ServerCause
from prefixbench.core.requests import Request
from prefixbench.core.similarity import system_text
from prefixbench.engines.facts import facts_of
from prefixbench.results.ledger_lines import Entry

_SIGNATURES = {
    "Act as an expert": Agent.AIDER,
    "You are opencode": Agent.OPENCODE,
    "You are Qwen Code": Agent.QWEN_CODE,
}

_BY_CAUSE = {
    Cause.VOLATILE_VALUE: "Freeze the value for the conversation, or add it to the newest message and leave it there.",
    Cause.SYSTEM_CHANGED: "Keep the system prompt as it was, and say what has changed in the newest message.",
    Cause.TOOLS_REORDERED: "Sort the tools by name, and their schema keys, before sending.",
    Cause.TOOLS_CHANGED: "Send the same tools with every request of a conversation, summary requests included.",
    Cause.HISTORY_DROPPED: "Drop old messages rarely and in large steps, and hold the cut still in between.",
    Cause.HISTORY_EDITED: "Shorten a message once, when it arrives, and never touch it again.",
    Cause.HISTORY_MOVED: "Leave the text in place, where it was first sent, and add it again only when it changes.",
    Cause.COMPACTION: "This is the price of compacting: compact rarely, and prefill the new prompt during a pause.",
    Cause.OPTION_CHANGED: "Keep this option the same for the whole conversation.",
    Cause.REASONING_DROPPED: "Send the reasoning back, under the key that the server reads.",
    Cause.FORMATTING: "Send earlier messages back byte for byte, without parsing and writing them again.",
    Cause.TEMPLATE: "Use a chat template that renders a message the same whatever follows it.",
}
_BY_DETAIL = {
    Detail.BILLING_HASH: "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0, which removes the changing checksum from the prompt.",
    Detail.ACROSS_CONVERSATIONS: "Move what differs between conversations behind all that they share, into the "
    "newest user message.",
    Detail.LINES_REORDERED: "Sort these lines before sending, so that they keep their order.",
    Detail.CONTEXT_REBUILT: "Move the text that changes behind the history, into the newest message, and leave "
    "earlier messages as they were sent.",
    Detail.IMAGE: "Leave old images as they were sent, or remove them rarely and many at a time.",
    Detail.REPLY_ALTERED: "Send each reply back byte for byte as the model wrote it, with its keys in their order.",
    Detail.TOOL_CHOICE: "Keep tool_choice the same, and ask for a plain answer in the newest message: on SGLang, "
    '"none" or a name takes tools out of the prompt.',
    Detail.CACHE_NAMESPACE: "Use one salt and one adapter for the whole conversation: each has a cache of its own.",
    Detail.TEMPLATE_DATE: "Fix the template's date: pass date_string in chat_template_kwargs if it reads that, or "
    "serve a copy without strftime_now.",
    Detail.TEMPLATE_MOVES_TOOLS: "Use a chat template that renders the tools once, at the top.",
    Detail.TEMPLATE_DROPS_REASONING: "Use a chat template, or an option of it, that keeps earlier reasoning.",
    Detail.TEMPLATE_HAS_PRESERVE_THINKING: "Set preserve_thinking to true in chat_template_kwargs.",
    Detail.TEMPLATE_HAS_CLEAR_THINKING: "Set clear_thinking to false in chat_template_kwargs.",
}
_AIDER_FILES = (
    "aider puts its repository map and added files before the history: /add files at the start of a chat, and "
    "hold the map still with --map-refresh manual."
)
_QWEN_START = (
    "Qwen Code rebuilds its first message, with the date and a folder listing, on each resume: keep the session "
    "running instead of resuming it."
)
_BY_AGENT: dict[tuple[Agent | None, Cause], str] = {
    (Agent.AIDER, Cause.HISTORY_EDITED): _AIDER_FILES,
    (Agent.OPENCODE, Cause.TOOLS_CHANGED): "Send the same tools with every request. opencode's plan mode rewrites "
    "the task tool, so switch modes rarely and early in a session.",
    (Agent.QWEN_CODE, Cause.HISTORY_EDITED): _QWEN_START,
    (Agent.QWEN_CODE, Cause.VOLATILE_VALUE): _QWEN_START,
}
_BY_SERVER_CAUSE = {
    ServerCause.EVICTED: "Give the cache more memory, or run fewer conversations at once on each replica.",
    ServerCause.ROUTED: "Keep each conversation on one replica and slot, with sticky or cache-aware routing.",
    ServerCause.IN_FLIGHT: "Send one request with the shared prefix first, and the others once it has its first token.",
    ServerCause.MODEL_RELOADED: "Use the same model and context size for every request, side requests included.",
    ServerCause.TRUNCATED: "Raise the server's context (on Ollama, num_ctx or OLLAMA_CONTEXT_LENGTH): the model "
    "never saw these tokens.",
    ServerCause.UNEXPLAINED: "The requests allow this reuse, so look at the server: that caching is on, and "
    "that it has enough slots and cache RAM. A replay with `prefixbench run` sees both.",
}


def agent_of(request: Request) -> Agent | None:
    """Recognises an agent by the first words of its system prompt."""
    text = system_text(request)
    return next((agent for opening, agent in _SIGNATURES.items() if text.startswith(opening)), None)


def client_fix(entry: Entry) -> str:
    is_general = entry.detail in (None, Detail.CONTEXT_REBUILT)
    if is_general and (entry.agent, entry.cause) in _BY_AGENT:
        return _BY_AGENT[entry.agent, entry.cause]
    return _BY_DETAIL[entry.detail] if entry.detail in _BY_DETAIL else _BY_CAUSE[entry.cause]


def server_fix(cause: ServerCause, entry: Entry) -> str:
    fixes, detail = facts_of(entry.engine).fixes, entry.server_detail
    if cause is ServerCause.ROUNDING:
        return f"The server reuses only whole blocks. If it matters, {fixes.blocks}."
    if cause is ServerCause.CACHING_OFF:
        if detail is Detail.REQUEST_BYPASSES_CACHE:
            return "The request itself turns the cache off: remove cache_prompt: false, or whatever bypasses it."
        return fixes.caching
    if cause is ServerCause.NO_CHECKPOINT:
        return _checkpoint_fix(entry)
    if cause is ServerCause.SLOT_OVERWRITTEN:
        if detail is Detail.SIDE_REQUEST and entry.agent is Agent.OPENCODE:
            return f"{fixes.slots} `opencode run --title NAME` sends no title request."
        return fixes.slots
    return _BY_SERVER_CAUSE[cause]


def _checkpoint_fix(entry: Entry) -> str:
    fixes = facts_of(entry.engine).fixes
    if entry.server_detail is Detail.WINDOW_MAY_BE_KEPT:
        flag = fixes.whole_window_flag or "--swa-full on llama.cpp, or --disable-hybrid-swa-memory on SGLang"
        return (
            f"Only append to the prompt, or keep all tokens of the window layers with {flag}. That takes more memory."
        )
    if entry.engine is None:  # the server's flag for more states is already on
        return "Only append to the prompt: this model can go back only to a saved state."
    return f"Only append to the prompt, or {fixes.checkpoints}."
