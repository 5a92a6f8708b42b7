"""No strategy gets anything for free, and arms that are compared meet the same machine."""

import json
import time
from dataclasses import dataclass

import pytest

from helpers import assistant, by_arm, run, simulate, system, write_log
from prefixbench import Strategy, UserError
from prefixbench.core.messages import user
from prefixbench.core.writer import Writer
from prefixbench.report.content import run_report

WEIGHTLESS = {"server": {"model": "weightless"}}


@dataclass
class Ponders(Strategy):
    async def prepare(self, request, host):
        time.sleep(0.03)
        return request


def test_a_strategys_own_time_is_part_of_the_wait(tmp_path, fake):
    config = {"server": {"url": fake().url}, "workload": {"turns": 2}, "strategies": ["test_fairness.Ponders"]}
    result = run(tmp_path, config)
    assert result.requests.compute_s.min() >= 0.03
    assert by_arm(result).wait_s.iloc[0] >= 0.06


def test_no_strategy_pins_a_slot_by_itself(tmp_path):
    config = {"server": {"model": "weightless", "slots": 3}, "load": {"concurrency": 3, "one_at_a_time": True}}
    config |= {"strategies": ["reduce", "keepwarm"], "summaries": "scripted", "workload": {"turns": 2}}
    assert list(simulate(tmp_path, config).requests.groupby("arm").slot.nunique()) == [1, 1]


def test_on_a_log_only_correct_stands_for_a_mended_agent(tmp_path):
    history, lines = [], []
    for turn in range(4):
        history += [user(Writer(turn).prose(200))]
        opening = user(f"Files in this folder: {'a.py ' * turn}")
        lines.append({"session_id": "s", "max_tokens": 9, "messages": [system("Be brief."), opening, *history]})
        history += [assistant("Done.")]
    config = WEIGHTLESS | {"workload": {"path": str(write_log(tmp_path / "log", lines))}}
    result = simulate(tmp_path / "run", config | {"strategies": ["as_recorded", "correct", "stabilize"]})
    resent = by_arm(result).resent_client_tokens
    assert resent["stabilize"] == resent["as_recorded"] > 1000
    assert resent["correct"] == 0
    assert any(note.startswith("correct stands for an agent that was mended") for note in run_report(result).notes)


def test_tokenpilot_resends_what_qwen_code_makes_it_resend(samples, tmp_path):
    config = {"server": {"model": "weightless", "context": 32768}, "strategies": ["tokenpilot"]}
    result = simulate(tmp_path, config | {"workload": {"path": str(samples / "agent-traffic/qwen-code.jsonl")}})
    assert by_arm(result).resent_client_tokens.iloc[0] > 3000


def test_arms_take_turns_and_keep_the_start_that_their_conversations_share(tmp_path):
    config = WEIGHTLESS | {"workload": {"conversations": 6, "turns": 3}}
    together = simulate(tmp_path / "a", config | {"strategies": ["correct", "text_format"]}).requests
    alone = simulate(tmp_path / "b", config).requests
    assert list(together["round"]) == sorted(together["round"])
    assert set(together.groupby("round").arm.first()) == {"correct", "text_format"}
    assert list(together[together.arm == "correct"].cached_tokens) == list(alone.cached_tokens)


def test_a_log_whose_conversations_share_more_runs_in_one_piece(tmp_path):
    shared = Writer(1).prose(300)
    lines = [{"session_id": name, "messages": [user(f"{shared} {name}")]} for name in "abcd"]
    config = WEIGHTLESS | {"workload": {"path": str(write_log(tmp_path / "log", lines))}}
    assert set(simulate(tmp_path / "run", config | {"strategies": ["correct", "reduce"]}).passes.rounds) == {1}


def test_each_repeat_has_fresh_conversations_which_all_arms_share(tmp_path):
    strategies = [{"correct": {"label": label}} for label in "ab"]
    tokens = simulate(tmp_path, WEIGHTLESS | {"strategies": strategies, "repeats": 3}).requests
    tokens = tokens.groupby(["arm", "repeat"]).prompt_tokens.sum()
    assert tokens["a"].nunique() == 3
    assert tokens["a"].equals(tokens["b"])


def test_a_strategy_that_never_acted_is_named(tmp_path):
    config = WEIGHTLESS | {"workload": {"turns": 3}, "strategies": ["correct", "sliding_window", "dynamic_system"]}
    report = run_report(simulate(tmp_path, config))
    assert [row.comparison.verdict for row in report.rows] == ["baseline", "never acted", "more tokens"]
    assert "sliding_window never acted" in report.verdicts[0]


def test_text_that_is_cut_shows_even_where_the_facts_stay(tmp_path):
    config = WEIGHTLESS | {"workload": {"kind": "tasks", "tasks": 2, "calls": 1, "result_tokens": 1500}}
    config["strategies"] = ["correct", "text_format", "reduce"]
    kept = by_arm(simulate(tmp_path / "a", config)).text_kept_pct
    assert kept["correct"] == kept["text_format"] == 100
    assert 5 < kept["reduce"] < 50
    assert by_arm(simulate(tmp_path / "b", WEIGHTLESS | {"strategies": ["text_format"]})).text_kept_pct.iloc[0] == 100


def test_server_settings_are_compared_beside_strategies(tmp_path):
    config = WEIGHTLESS | {"strategies": ["correct", "text_format"], "sweep": {"server.caching": [True, False]}}
    report = run_report(simulate(tmp_path, config))
    row = next(row.fields() for row in report.rows if row.arm == "correct caching=false")
    assert (row["baseline"], row["verdict"]) == ("correct caching=true", "more tokens")
    assert "Setting server.caching=false makes the server compute" in report.verdicts[0]


def test_a_collapse_in_one_repeat_is_not_called_harmless(tmp_path):
    config = {
        "server": {"engine": "sglang", "model": "weightless", "cache_tokens": 2048},
        "load": {"one_at_a_time": True},
    }
    config |= {"workload": {"conversations": 6, "turns": 7, "result_tokens": 90}, "sweep": {"load.concurrency": [1, 6]}}
    assert (
        run_report(simulate(tmp_path, config)).verdicts[0].startswith("[simulated] Reuse of the cache collapses at 6")
    )


def test_a_servers_echo_of_a_private_prompt_stays_out_of_the_shareable_files(tmp_path, fake):
    def script(body, _):
        return "quince" in json.dumps(body) and (400, [json.dumps({"error": f"too long: {body['messages']}"}).encode()])

    log = write_log(tmp_path / "log", [{"messages": [user("quince")]}])
    config = {"workload": {"path": str(log)}, "sweep": {"server.url": [fake(script=script).url, fake().url]}}
    result = run(tmp_path / "run", config)
    assert "longest prompt" in by_arm(result).error.iloc[0]
    assert not [path for path in result.folder.iterdir() if path.is_file() and b"quince" in path.read_bytes()]


def test_a_run_does_not_go_on_under_another_template(tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}")
    config = {"server": {"model": "weightless", "chat_template": str(template)}, "repeats": 2}
    folder = simulate(tmp_path / "run", config).folder
    (folder / "arms.jsonl").write_text((folder / "arms.jsonl").read_text().splitlines()[0] + "\n")
    template.write_text("Hello " + template.read_text())
    with pytest.raises(UserError, match="another chat template"):
        simulate(folder, config)
