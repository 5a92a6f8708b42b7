from pathlib import Path

import pytest

import prefixbench
from helpers import simulate
from prefixbench.report.content import run_report
from prefixbench.report.formats import print_brief
from prefixbench.report.glossary import STRATEGIES as EXPLAINED
from prefixbench.strategies import COMBINATIONS, STRATEGIES
from written_runs import written

RESULTS = Path(__file__).parents[2] / "results"
APPEND = "Only append to the prompt (correct)."
UNCLEAR = "This run shows no clear difference in waiting time for"
COLLAPSE = (
    "Reuse of the cache collapses at {} conversations at once with cache_tokens=2048, "
    "at {} with cache_tokens=4096 and at {} with cache_tokens=8192."
)
# How the headline of each case begins.
HEADLINES = {
    "cache-pressure-llamacpp": [COLLAPSE.format(2, 3, 6)],
    "cache-pressure-llamacpp-simulated": [COLLAPSE.format(2, 3, 6)],
    "cache-pressure-vllm": [COLLAPSE.format(3, 6, 12)],
    "cache-pressure-vllm-simulated": [COLLAPSE.format(3, 6, 12)],
    "compaction": [APPEND],
    "compaction-105k": ["Keep warm_compaction,"],
    "compaction-real": [APPEND],
    "hybrids": [APPEND, "Use text_format,"],
    "keepwarm": [UNCLEAR, UNCLEAR, "Use keepwarm,"],
    "overview": [APPEND, UNCLEAR],
    "routing": ["Send each conversation to one replica (server.routing=sticky)."],
    "six-modes-llama-cpp-python": [APPEND],
    "six-modes-llamacpp": [APPEND],
    "six-modes-mlx": [APPEND],
    "six-modes-sglang": [APPEND],
    "six-modes-vllm": [APPEND],
    "slot-affinity": ["Keep each conversation on one slot (load.pin_slots=true)."],
    "strategies-simulated": ["Use reduce,"],
    "tokenpilot-ablation": [
        "Use values_at_tail,",
        "Use tokenpilot,",
        "Use tokenpilot,",
        "Set strategies.signal=none.",
        "Use tokenpilot,",
    ],
}
SMALL = {"server": {"model": "weightless"}, "workload": {"conversations": 3, "turns": 3}}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in RESULTS.glob("*/run.json")))
def test_each_reference_run_has_its_headline_last_on_one_screen(name, capsys):
    report = run_report(prefixbench.load(RESULTS / name))
    for answer, expected in zip(report.answers, HEADLINES[name], strict=True):
        assert answer.sentences[0].startswith(expected)
    print_brief(report, Path(name))
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 40
    assert " ".join(printed.split()).endswith(report.verdicts[-1])


def test_every_strategy_is_explained():
    assert {*STRATEGIES, *COMBINATIONS} <= EXPLAINED.keys()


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


def test_a_sweep_says_from_where_a_strategy_pays(tmp_path):
    config = SMALL | {"workload": {"kind": "tasks", "tasks": 2, "calls": 1}, "strategies": ["correct", "reduce"]}
    report = run_report(simulate(tmp_path, config | {"sweep": {"workload.result_tokens": [20, 1500]}}))
    assert report.answers[0].sentences[1] == "It pays from result_tokens=1500 on."


def test_caching_off_is_said_first(tmp_path):
    config = SMALL | {"strategies": ["correct", "text_format"]}
    report = run_report(simulate(tmp_path, config, server__caching=False))
    assert report.answers[0].sentences[0].startswith("Prefix caching is off")


def test_no_difference_is_not_the_headline_while_an_arm_is_absent(tmp_path):
    written(tmp_path, {"a": [5, 6, 7], "b": [6, 5, 7], "c": [5, 6, 7]})
    ended = (tmp_path / "arms.jsonl").read_text().splitlines(True)
    (tmp_path / "arms.jsonl").write_text("".join(ended[:2]))
    assert run_report(prefixbench.load(tmp_path)).answers[0].sentences[0] == "Not compared: c (incomplete)."


def test_the_version_is_printed(cli):
    assert cli("--version").stdout.startswith("prefixbench 0.")
