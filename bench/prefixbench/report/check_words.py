"""The sentences of a check: its verdict, its fixes and its notes."""

from prefixbench.checker.result import Case, Check, Evidence, FolderCheck, Name, Outcome, ServerCheck, TemplateCheck
from prefixbench.core.errors import several
from prefixbench.models import is_weightless
from prefixbench.models.shape import Kind

TITLES = {
    Name.GROWING_CONVERSATION: "growing conversation",
    Name.CHAT_WITHOUT_TOOLS: "chat without tools",
    Name.OWN_REPLY: "own reply sent back",
    Name.TOOL_LOOP: "tool loop",
    Name.TURN_AFTER_REASONING: "new turn after reasoning",
    Name.TOOL_LOOP_WITHOUT_REASONING: "tool loop, no reasoning",
    Name.TURN_AFTER_TOOLS: "new turn, no reasoning",
    Name.SIDE_CALL: "side call in between",
    Name.TWO_CONVERSATIONS: "two conversations in turn",
    Name.LATE_SYSTEM_MESSAGE: "late system message",
    Name.FORK: "fork in the middle",
    Name.MESSAGES_API: "Messages API",
    Name.RESPONSES_API: "Responses API",
    Name.LONG_PROMPT: "long prompt",
}


def title(check: Check) -> str:
    if isinstance(check, FolderCheck):
        return f"Check of {several(len(check.templates), 'chat template')}"
    if isinstance(check, TemplateCheck):
        return f"Check of {check.template}"
    return f"Check of {check.model} on {'an OpenAI-compatible server' if check.engine == 'openai' else check.engine}"


def verdict(check: Check) -> list[str]:
    if isinstance(check, FolderCheck):
        oks = [template.ok for template in check.templates]
        counts = f"{oks.count(False):,} lose much in some case, and {oks.count(True):,} in none that they accept."
        return [counts + (f" {oks.count(None):,} could not be rendered." if None in oks else "")]
    if isinstance(check, TemplateCheck):
        opening = "This template breaks the cache." if check.ok is False else ""
        return [f"{opening} {_tally(check.cases)}".strip()]
    if check.caching is None:
        return ["It is not known whether caching works.", check.reason]
    estimate = " This is an estimate from times, for want of counts." if check.evidence is Evidence.TIMING else ""
    if not check.caching:
        return [f"Caching does not work.{estimate}", check.reason]
    return [f"Caching works. {_tally(check.cases)}{estimate}", check.reason]


def _tally(cases: list[Case]) -> str:
    def named(*outcomes: Outcome) -> str:
        return "; ".join(TITLES[case.name] for case in cases if case.outcome in outcomes)

    lost, open_cases = named(Outcome.LOST), named(Outcome.UNSURE, Outcome.NOT_TRIED)
    sentences = []
    if lost:
        sentences.append(f"Much is lost in these cases: {lost}.")
    elif not open_cases:
        sentences.append("No case that it accepts loses much." if named(Outcome.REFUSED) else "No case loses much.")
    if open_cases:
        sentences.append(f"Still open: {open_cases}.")
    return " ".join(sentences)


def notes(check: Check) -> list[str]:
    if isinstance(check, FolderCheck):
        return ["Tokens are approximate. For the causes and cures of one template, give its file to --chat-template."]
    return [*(_template_notes(check) if isinstance(check, TemplateCheck) else _server_notes(check)), *check.notes]


def _template_notes(check: TemplateCheck) -> list[str]:
    found = ["Tokens are approximate, as no tokenizer is at hand."] if check.approximate else []
    if check.kind is None:
        found.append("Costs are those of a plain model. Add --model for a window or recurrent one, which loses more.")
    elif check.kind != Kind.PLAIN:
        found.append(
            f"Costs are simulated for {check.kind} layers on {check.engine} (see --server). Such a model goes back "
            "only to a saved state, so any edit in the middle of a prompt can lose all of it."
        )
    return found


def _server_notes(check: ServerCheck) -> list[str]:
    def size(tokens: int | None) -> str:
        return "not known" if tokens is None else several(tokens, "token")

    rolls_back = {True: "yes", False: "no", None: "not known"}[check.rolls_back]
    long_prompts = {True: "cut silently", False: "refused", None: "not known"}[check.cuts_prompts]
    found = [
        f"Block: {size(check.block_tokens)}. Context: {size(check.context_tokens)}. States roll back: {rolls_back}. "
        f"Prompts beyond the context: {long_prompts}."
    ]
    if check.prefill:
        speeds = ", ".join(f"{speed.tokens_per_s:,.0f} at depth {speed.depth_tokens:,}" for speed in check.prefill)
        decode = f" Decode: {check.decode_tokens_per_s:,.0f}." if check.decode_tokens_per_s else ""
        found.append(f"Measured tokens a second. Prefill: {speeds}.{decode}")
    if is_weightless(check.model):
        found.append("The model is weightless: token counts hold, but times say nothing of a real model.")
    return found
