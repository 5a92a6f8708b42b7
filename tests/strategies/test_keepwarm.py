import asyncio

import pytest

from fake_server import DONE, event
from helpers import assistant, by_arm, run, simulate, system
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.messages import text_of, user
from prefixbench.workloads import Tasks

OPTIONS = {"threshold": 0.25, "tail_tokens": 400}
KEEPWARM = {"keepwarm": OPTIONS | {"label": "keepwarm"}}
CONFIG = {"server": {"model": "weightless"}, "summaries": "scripted", "summary_tokens": 50, "load": {"pause_s": 600}}
TASKS = {"kind": "tasks", "conversations": 2, "tasks": 6}


def test_volatile_values_are_appended_and_never_rewritten():
    strategy, history, sent = make_strategy("log_values"), [], []
    for minute in (1, 1, 2):
        history.append(user(f"Step {len(history)}"))
        request = Request([system(f"Session id: s7\nCurrent time: 10:0{minute}"), *history])
        before, sent = sent, asyncio.run(strategy.prepare(request, Host())).messages
        assert sent[: len(before)] == before
        history.append(assistant("Done."))
    assert [text_of(message).count("=") for message in sent] == [0, 2, 0, 0, 0, 1]
    assert text_of(sent[-1]).endswith("10:02")


@pytest.mark.parametrize("name", ["keep_last_n", "dynamic_profile", "tokenpilot", "shuffled_tools"])
def test_prewarm_changes_no_turn_and_moves_prefill_into_the_pause(tmp_path, name):
    result = simulate(tmp_path, CONFIG | {"workload": TASKS, "strategies": [name, f"{name}+prewarm"]})
    plain, warmed = (own for _, own in result.requests[result.requests.kind == "turn"].groupby("arm"))
    assert list(plain.prompt_tokens) == list(warmed.prompt_tokens)
    if name != "shuffled_tools":  # nobody can know the next shuffle
        assert warmed.uncached_tokens.sum() < plain.uncached_tokens.sum()
        # The replayed reply is never prefilled ahead, so each turn still pays for its new messages.
        ledger = result.ledger[result.ledger.kind == "turn"].groupby("arm").new_tokens.sum()
        assert ledger.iloc[1] >= 0.98 * ledger.iloc[0]


def test_prewarm_sends_nothing_when_the_prefix_is_already_cached(tmp_path):
    assert set(simulate(tmp_path, CONFIG | {"strategies": ["prewarm"]}).requests.kind) == {"turn"}


@pytest.mark.parametrize(
    ("workload", "path"), [(TASKS | {"host": "per_request"}, "archived"), ({"kind": "recall"}, "scripted")]
)
def test_with_long_pauses_no_turn_pays_for_a_rewrite(tmp_path, workload, path):
    result = run(tmp_path, CONFIG | {"workload": workload, "strategies": [KEEPWARM]})
    requests, turns = result.requests, result.ledger[result.ledger.kind == "turn"]
    assert path in set(result.events.path)
    assert requests.background[requests.kind == "prewarm"].all()
    assert turns.resent_client_tokens.sum() < 0.1 * turns.new_tokens.sum()
    assert by_arm(result).background_tokens.iloc[0] > 1000


def test_it_cannot_see_how_long_a_pause_will_be(tmp_path):
    config = CONFIG | {"workload": TASKS, "strategies": [KEEPWARM], "sweep": {"load.pause_s": [1, 600]}}
    short, long = (list(own.prompt_tokens) for _, own in simulate(tmp_path, config).requests.groupby("arm"))
    assert short == long


def test_a_handoff_that_outlasts_its_pause_is_abandoned_recorded_and_not_tried_again(tmp_path, fake):
    def script(body, _):
        if body["max_tokens"] == 50 and "cache_salt" in body and not abandoned:
            abandoned.append(body)
            return [*[event({"content": "a"}), 0.02] * 10_000, DONE]
        return None

    abandoned = []
    config = CONFIG | {"server": {"url": fake(script=script).url, "context": 32768}, "load": {"pause_s": 0.5}}
    strategy = {"idle_compaction": {"threshold": 0.22, "tail_tokens": 400}}
    workload = {"kind": "recall", "conversations": 1, "turns": 9, "turn_tokens": 1000}
    result = run(tmp_path, config | {"workload": workload, "strategies": [strategy]})
    summaries = result.requests[result.requests.kind == "summary"]
    assert list(result.events.path) == ["cancelled", "scripted"]
    assert list(summaries.abandoned) == list(summaries.background) == [True, False]
    assert set(result.requests.status) == {"ok"}


def test_archived_results_can_be_recovered():
    (conversation,) = Tasks(conversations=1).build()
    strategy, host, history = make_strategy("keepwarm", **OPTIONS), Host(), list(conversation.system)
    stubs = []
    for turn in conversation.turns:
        history += turn.inputs
        sent = asyncio.run(strategy.prepare(Request(list(history), conversation.tools), host))
        strategy.observe(sent, Reply(turn.reply))
        history.append(turn.reply)
        stubs += [message for message in sent.messages if text_of(message).startswith("[Removed")]
    originals = {message.get("tool_call_id"): text_of(message) for message in history}
    assert len(stubs) > 5
    for stub in stubs:
        assert host.archive.recover({"key": text_of(stub).split('"')[1]}) == originals[stub["tool_call_id"]]
