"""Tells a model's reasoning from its answer, also where the server leaves both in the content."""

from prefixbench.core.messages import Message, reasoning_of, text_of

OPENING, CLOSING = "<think>", "</think>"


def shows_thinking(message: Message) -> bool:
    text = text_of(message)
    return bool(reasoning_of(message)) or text.lstrip().startswith(OPENING) or CLOSING in text


def answer_only(message: Message, may_end_in_thought: bool = False) -> Message:
    """Moves reasoning out of the content. With `may_end_in_thought`, a text with no tag is all reasoning."""
    text = text_of(message)
    begins_with_thought = may_end_in_thought or text.lstrip().startswith(OPENING)
    if reasoning_of(message) or not (begins_with_thought or CLOSING in text):
        return message
    thought, _, answer = text.partition(CLOSING)
    return {**message, "content": answer.lstrip(), "reasoning_content": thought.lstrip().removeprefix(OPENING)}
