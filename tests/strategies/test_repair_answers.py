"""Whether a real model reads `repair`'s notes: asked for a value that has changed, it is to give the current one."""

from dataclasses import replace
from random import Random

import pytest

from helpers import assistant, launched, system
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.messages import text_of, user
from prefixbench.core.writer import Writer

MODEL = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "quantization": "q4_0", "context": 2048}
VALUES = {
    "Current city": ("Which city am I in now?", "Oslo Lima Cairo Dublin Kyoto Quito"),
    "Current branch": ("Which branch are we on now?", "falcon walnut copper meadow harbor violet"),
    "Open tickets": ("How many tickets are open now?", "17 23 48 65 82 91"),
    "Current time": ("What time is it now?", "09:15 10:40 11:25 14:05 16:30 18:55"),
}
TRIES = 3  # for each kind of value
BACKGROUND = Writer(1).prose(60)


def turns_of(question):
    """Gives the messages that each turn adds."""
    first, agreed = [user(f"Please keep these notes. {BACKGROUND}")], assistant("All right.")
    return [first, [agreed, user("Thank you.")], [agreed, user(question)]]


async def ask_both(server, label, values, turns):
    """Plays a turn for each value. Gives the answers to the agent's own last request, and to the repaired one."""
    strategy, host, history = make_strategy("repair"), Host(MODEL["context"]), []
    for value, messages in zip(values, turns, strict=True):
        history += messages
        given = Request([system(f"You are a helpful assistant.\n{label}: {value}\nAnswer briefly."), *history])
        repaired = await strategy.prepare(given, host)
        strategy.observe(repaired, Reply())
    assert values[0] in text_of(repaired.messages[0])  # so the current value stands only in a note
    requests = [replace(request, max_tokens=24, fixed_length=False) for request in (given, repaired)]
    return [text_of((await server.send(request)).message) for request in requests]


@pytest.mark.engines
def test_a_real_model_gives_the_current_value_about_as_often_with_repair(tmp_path):
    rng, right_without, right_with = Random("question"), 0, 0
    with launched(tmp_path / "log", **MODEL) as (server, run):
        for label, (question, choices) in [*VALUES.items()] * TRIES:
            values = rng.sample(choices.split(), 3)
            answers = run(ask_both(server, label, values, turns_of(question)))
            print(values, answers, flush=True)
            without, with_repair = (values[-1] in text and values[0] not in text for text in answers)
            right_without += without
            right_with += with_repair
    print(f"The current value: {right_without} without repair and {right_with} with it, of {TRIES * len(VALUES)}")
    assert right_without > 0 and right_with >= right_without - 2
