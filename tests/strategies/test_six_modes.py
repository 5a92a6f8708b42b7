import asyncio
import itertools
import json
from os.path import commonprefix
from random import Random

import pytest
from tokenizers import Tokenizer

from prefixbench import Host, Request, make_strategy
from prefixbench.core.estimate import estimate_tokens
from prefixbench.core.messages import text_of, tool_call, tool_result, user
from prefixbench.models import CPU_MODEL, find_model
from prefixbench.workloads import React

SYSTEM, TASK = {"role": "system", "content": "Be brief."}, user("Do it.")
HISTORY = [m for n in range(5) for m in (tool_call(f"c{n}", "grep", {"n": n}), tool_result(f"c{n}", f"result {n}"))]
TOOLS = React().build()[0].tools
FAULTY = ["dynamic_system", "shuffled_tools", "dynamic_profile", "sliding_window", "text_format"]


def prepared(name, **options):
    request = Request([SYSTEM, TASK, *HISTORY], TOOLS)
    return asyncio.run(make_strategy(name, **options).prepare(request, Host(rng=Random(1))))


def test_each_mode_changes_one_thing():
    assert prepared("correct") == Request([SYSTEM, TASK, *HISTORY], TOOLS)
    clock = prepared("dynamic_system").messages
    assert clock[0]["content"].startswith("Be brief.\n\nCurrent time: 20")
    assert clock[1:] == [TASK, *HISTORY]
    shuffled = prepared("shuffled_tools")
    assert shuffled.messages == [SYSTEM, TASK, *HISTORY]
    assert list(shuffled.tools) != list(TOOLS)
    assert sorted(map(json.dumps, shuffled.tools)) == sorted(map(json.dumps, TOOLS))
    assert prepared("dynamic_profile").messages == [SYSTEM, user("Account status: 99 credits left."), TASK, *HISTORY]
    assert prepared("sliding_window").messages == [SYSTEM, TASK, *HISTORY[-6:]]
    *start, flat = prepared("text_format").messages
    assert start == [SYSTEM, TASK]
    assert 'CALL grep {"n": 4}\nTOOL: result 4' in flat["content"]


@pytest.mark.parametrize("name", FAULTY)
def test_the_demos_layout_puts_the_task_last(name):
    assert prepared(name, layout="demo").messages[-1] == TASK


def test_a_window_grows_to_keep_a_results_call():
    assert prepared("sliding_window", messages=5).messages == [SYSTEM, TASK, *HISTORY[-6:]]


def test_the_workload_follows_its_seed():
    assert React(seed=3).build() == React(seed=3).build() != React(seed=4).build()


def test_conversations_share_only_the_system_prompt_and_tools():
    conversations = React(conversations=40, turns=5).build()
    assert len({(c.system[0]["content"], json.dumps(c.tools)) for c in conversations}) == 1
    tasks = sorted(text_of(c.turns[0].inputs[0]) for c in conversations)
    assert all(" " not in commonprefix(pair) for pair in itertools.pairwise(tasks))
    results = [text_of(turn.inputs[0]) for c in conversations for turn in c.turns]
    assert len(set(results)) == len(results)


@pytest.mark.parametrize("size", [100, 2000])
def test_results_have_the_size_asked_for_and_tokenise_like_code(size):
    tokenizer = Tokenizer.from_file(str(find_model(CPU_MODEL).path / "tokenizer.json"))
    texts = [text_of(t.inputs[0]) for c in React(turns=30, result_tokens=size).build() for t in c.turns[1:]]
    tokens = sum(len(tokenizer.encode(text)) for text in texts)
    assert tokens / len(texts) == pytest.approx(size, rel=0.2)
    assert sum(map(estimate_tokens, texts)) == pytest.approx(tokens, rel=0.15)
    assert 2.3 < sum(map(len, texts)) / tokens < 4
