"""Invariants of every strategy, on seeded random conversations."""

import asyncio
import copy
import subprocess
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.archive import RECOVERY
from prefixbench.core.messages import split_system, text_of, tool_call, tool_result, user
from prefixbench.core.writer import Writer
from prefixbench.strategies import COMBINATIONS, STRATEGIES
from prefixbench.strategies.handoff import LAST_LINE, laid_out
from prefixbench.workloads.tool_output import CATEGORIES, TOOLS

NAMES = [*STRATEGIES, *COMBINATIONS, "dynamic_system+stabilize", "sliding_window+reduce", "reduce+warm_compaction"]
NAMES += [
    "sliding_window+evict",
    "evict+lcm_compaction",
    "warm_compaction+stabilize",
    "keep_last_n+prewarm",
    "tokenpilot+prewarm",
]
SMALL = {"tail_messages": 2, "trigger_chars": 300, "target_chars": 200, "batch_turns": 1, "turns": 2, "messages": 3}
# In each step: how many tools the model calls, and how many more messages the user adds.
STEPS = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 0, 0, 1])), min_size=16, max_size=24)


def small(name):
    options = {}
    for option, value in SMALL.items():
        try:
            make_strategy(name, **{option: value})
            options[option] = value
        except Exception:
            continue
    return make_strategy(name, **options)


def random_turns(seed, steps):
    """Parallel calls, reused call ids, null and list content, and runs of user messages."""
    writer = Writer(seed)
    inputs = [user(f"question 0 {writer.prose(20)}")]
    for number, (call_count, extra_questions) in enumerate(steps, 1):
        if call_count:
            ids = [f"call{n}" for n in range(call_count)]
            calls = [tool_call(i, "grep", {"pattern": writer.noun()})["tool_calls"][0] for i in ids]
            yield inputs, {"role": "assistant", "content": None, "tool_calls": calls}
            kinds = list(CATEGORIES.values())
            inputs = [
                tool_result(i, writer.choice(kinds).output(writer, writer.randint(20, 400), 0.5, "x")) for i in ids
            ]
        else:
            yield inputs, {"role": "assistant", "content": writer.prose(30)}
            inputs = []
        for extra in range(extra_questions + (0 if inputs else 1)):
            text = f"question {number}.{extra} {writer.prose(writer.randint(5, 200))}"
            inputs.append(
                user(text) if writer.random() < 0.8 else {"role": "user", "content": [{"type": "text", "text": text}]}
            )


def unreliable_model(rng):
    async def ask(request, kind):
        assert_calls_match_results(request.messages)
        note = laid_out(*"abcde") + f"\n{LAST_LINE}"
        good = Reply({"role": "assistant", "content": note}, "stop")
        return rng.choice([good, good, Reply(error="down"), Reply({"role": "assistant", "content": "eh"}, "length")])

    return ask


def assert_calls_match_results(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] in waiting
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
    assert not waiting


@pytest.mark.parametrize("name", NAMES)
@settings(derandomize=True, database=None, deadline=None, max_examples=6)
@given(seed=st.integers(0, 2**16), steps=STEPS)
def test_invariants(name, seed, steps):
    async def play():
        strategy, host = small(name), Host(4000, unreliable_model(Random(seed)), rng=Random(seed))
        history = [{"role": "system", "content": "Be brief.\nSession id: a1b2"}]
        for inputs, reply in random_turns(seed, steps):
            history += inputs
            request = Request(list(history), TOOLS)
            before = copy.deepcopy(request)
            sent = await strategy.prepare(request, host)
            assert request == before
            assert_calls_match_results(sent.messages)
            assert text_of(split_system(sent.messages)[0][0]).startswith("Be brief.")
            newest = next(text_of(message) for message in reversed(history) if message["role"] == "user")
            assert any(newest in text_of(message) for message in sent.messages)
            originals = [text_of(message) for message in history]
            for message in sent.messages:
                if RECOVERY in text_of(message) and message["role"] == "tool":
                    assert host.archive.recover({"key": text_of(message).split('"')[-2]}) in originals
            strategy.observe(sent, Reply(reply, "stop"))
            history.append(reply)
            await strategy.idle(host)

    asyncio.run(play())


def test_only_the_named_strategy_is_imported():
    code = "import sys, prefixbench; prefixbench.make_strategy('correct'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = {name.rpartition(".")[2] for name in modules if name.startswith("prefixbench.strategies.")}
    assert loaded & {path.partition(":")[0] for path in STRATEGIES.values()} == {"six_modes"}
