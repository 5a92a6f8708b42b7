"""Facts for a conversation that has none planted: identifiers that its inputs really hold."""

import re
from collections.abc import Sequence
from random import Random

from prefixbench.core.conversations import Fact, Turn
from prefixbench.core.messages import text_of

MOST_FACTS = 20
WINDOW_CHARS = 1000  # of a long message, only a random part is searched
# Not the letter of an escape such as \n, and long enough not to occur by chance.
_IDENTIFIER = re.compile(r"(?<![\w\\])(?=[A-Za-z]*[\d_])\w{9,60}\b", re.ASCII)
_COMMON = {"total_lines", "match_count"}  # keys of every result of the file agent


def sampled_facts(turns: Sequence[Turn], rng: Random) -> tuple[Fact, ...]:
    """One identifier, from any position, of each of up to 20 user messages and tool results."""
    inputs = [message for turn in turns for message in turn.inputs if message["role"] in ("user", "tool")]
    answers: dict[str, None] = {}
    for message in rng.sample(inputs, min(MOST_FACTS, len(inputs))):
        text = text_of(message)
        start = rng.randrange(len(text) - WINDOW_CHARS) if len(text) > 4 * WINDOW_CHARS else None
        text = text if start is None else text[start : start + WINDOW_CHARS]
        if found := sorted(set(_IDENTIFIER.findall(text)) - _COMMON - set(answers)):
            answers[rng.choice(found)] = None
    return tuple(Fact(answer, kind="sampled") for answer in answers)
