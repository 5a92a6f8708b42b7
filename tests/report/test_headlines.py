from pathlib import Path

import pytest

import prefixbench
from helpers import simulate
from prefixbench.report.content import run_report
from prefixbench.report.formats import print_brief
from written_runs import written

RESULTS = Path(__file__).parents[2] / "results"
FOLDERS = sorted(path.parent.name for path in RESULTS.glob("*/run.json"))
# For each folder of results/, the headline of each of its cases.
HEADLINES = {
    "cache-pressure-llamacpp": [
        "Reuse of the cache collapses at 2 conversations at once with a cache of 2,048 tokens, at 3 with a cache of"
        " 4,096 tokens and at 6 with a cache of 8,192 tokens."
    ],
    "cache-pressure-llamacpp-simulated": [
        "Reuse of the cache collapses at 2 conversations at once with a cache of 2,048 tokens, at 3 with a cache of"
        " 4,096 tokens and at 6 with a cache of 8,192 tokens."
    ],
    "compaction": ["Only append to the prompt."],
    "compaction-105k": ["Keep warm_compaction, which summarises on top of the cached prompt."],
    "hybrids": [
        "Only append to the prompt.",
        "Sending the history as one text (text_format) pays with the model weightless and the model weightless-window.",
    ],
    "keepwarm": [
        "In waiting time, this run cannot tell summary+prewarm, warm_compaction, keepwarm and tokenpilot+prewarm "
        "from keep_last_n+prewarm."
    ],
    "keepwarm-pauses-simulated": [
        "Use tokenpilot+prewarm, which shortens tool output, drops finished tasks and keeps the system prompt "
        "fixed, then fills the cache during pauses.",
        "Use keepwarm, which shortens tool output, and compacts and fills the cache in pauses.",
    ],
    "overview": [
        "Only append to the prompt.",
        "Only append to the prompt.",
        "In uncached tokens, this run cannot tell tokenpilot and warm_compaction from plain appending (correct).",
    ],
    "repair": ["Only append to the prompt."],
    "repair-recurrent": ["Only append to the prompt."],
    "routing": ["Send each conversation to one replica (server.routing=sticky)."],
    "six-modes-llamacpp": ["Only append to the prompt."],
    "six-modes-mlx": ["Only append to the prompt."],
    "slot-affinity": ["Keep each conversation on one slot (load.pin_slots=true)."],
    "strategies-simulated": ["Use reduce, which shortens long tool output."],
    "tokenpilot-ablation": [
        "Trimming the prompt (values_at_tail) pays with host=clean and host=per_request.",
        "Use tokenpilot, which shortens tool output, drops finished tasks and keeps the system prompt fixed.",
        "Trimming the prompt (tokenpilot) pays with batch_turns=3 or more.",
        "Set strategies.signal=none.",
        "Trimming the prompt (tokenpilot) pays in 3 of the 4 settings that were tried.",
    ],
}
SMALL = {"server": {"model": "weightless"}, "workload": {"conversations": 3, "turns": 3}}


def test_no_headline_is_left_from_a_folder_that_is_gone():
    assert HEADLINES.keys() <= set(FOLDERS)


@pytest.mark.parametrize("name", FOLDERS)
def test_each_reference_run_has_its_headline_last_on_one_screen(name, capsys):
    report = run_report(prefixbench.load(RESULTS / name))
    assert [answer.sentences[0] for answer in report.answers] == HEADLINES.get(name)
    print_brief(report, Path(name))
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 40
    assert " ".join(printed.split()).endswith(report.verdicts[-1])


def test_a_setting_that_made_no_difference_is_not_advised(tmp_path):
    sweep = {"server.caching": [False, True], "server.context": [4096, 8192]}
    (answer,) = run_report(simulate(tmp_path, SMALL | {"strategies": ["correct"], "sweep": sweep})).answers
    assert answer.sentences[0] == "Have the prefix cache on (server.caching=true)."
    assert "context" not in " ".join(answer.sentences)


def test_a_lighter_load_is_described_and_never_advised(tmp_path):
    config = {
        "server": {"engine": "sglang", "model": "weightless", "cache_tokens": 2048},
        "workload": {"conversations": 6, "turns": 7, "result_tokens": 90},
        "strategies": ["correct"],
        "load": {"one_at_a_time": True},
        "sweep": {"load.concurrency": [6, 1]},
    }
    (answer,) = run_report(simulate(tmp_path, config)).answers
    assert answer.sentences[0] == "Reuse of the cache collapses at 6 conversations at once."
    assert not any(sentence.startswith(("Use", "Set", "Keep")) for sentence in answer.sentences)


@pytest.mark.parametrize(("loads", "holds"), [([1, 3], True), ([2, 3], False)])
def test_reuse_is_said_to_hold_only_against_one_conversation_alone(tmp_path, loads, holds):
    config = SMALL | {"strategies": ["correct"], "load": {"one_at_a_time": True}, "sweep": {"load.concurrency": loads}}
    (answer,) = run_report(simulate(tmp_path, config, server__engine="sglang")).answers
    assert (answer.sentences[0] == "Reuse of the cache does not collapse up to 3 conversations at once.") == holds


def test_a_sweep_says_from_where_a_strategy_pays(tmp_path):
    config = SMALL | {"workload": {"kind": "tasks", "tasks": 2, "calls": 1}, "strategies": ["correct", "reduce"]}
    report = run_report(simulate(tmp_path, config | {"sweep": {"workload.result_tokens": [20, 1500]}}))
    assert report.answers[0].sentences[0] == "Shortening tool output (reduce) pays with result_tokens=1500 or more."


def test_caching_off_is_said_first(tmp_path):
    config = SMALL | {"strategies": ["correct", "text_format"]}
    report = run_report(simulate(tmp_path, config, server__caching=False))
    assert report.answers[0].sentences[0].startswith("Prefix caching is off")


def test_a_failed_arm_cannot_win(tmp_path):
    written(tmp_path, {"a": [5, 6, 7], "b": [1, 1.2, 1.4]})
    first, second = (tmp_path / "arms.jsonl").read_text().splitlines()
    (tmp_path / "arms.jsonl").write_text(f"{first}\n{second.replace('ok', 'failed', 1)}\n")
    assert run_report(prefixbench.load(tmp_path)).verdicts == ["b failed, and so cannot be compared."]


def test_no_difference_is_not_the_headline_while_an_arm_is_absent(tmp_path):
    written(tmp_path, {"a": [5, 6, 7], "b": [6, 5, 7], "c": [5, 6, 7]})
    ended = (tmp_path / "arms.jsonl").read_text().splitlines(True)
    (tmp_path / "arms.jsonl").write_text("".join(ended[:2]))
    assert run_report(prefixbench.load(tmp_path)).answers[0].sentences[0] == "Not compared: c (incomplete)."
