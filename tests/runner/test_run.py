"""Whole runs on a real llama-server."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import prefixbench
from conftest import PREFIXBENCH
from helpers import by_arm, eventually, gone, launched, run
from prefixbench import RunError, UserError
from prefixbench.results.store import Store

COUNTS = ["arm", "conversation", "turn", "prompt_tokens", "cached_tokens", "output_tokens"]


@pytest.fixture(scope="module")
def six_modes(tmp_path_factory):
    folder = prefixbench.run("six-modes", tmp_path_factory.mktemp("six"), {"server.model": "weightless"})
    return prefixbench.load(folder)


def test_a_rerun_gives_the_same_counts(six_modes, tmp_path):
    again = run(tmp_path, "six-modes", server__model="weightless")
    assert again.requests[COUNTS].equals(six_modes.requests[COUNTS])


def test_a_clock_costs_at_least_three_times_the_prefill(six_modes):
    rows = by_arm(six_modes)
    assert rows.uncached_tokens["dynamic_system"] >= 3 * rows.uncached_tokens["correct"]
    assert (rows.cached_tokens + rows.uncached_tokens).equals(rows.prompt_tokens)
    assert rows.counters_agree.all()
    assert (six_modes.requests.groupby("arm").cached_tokens.first() == 0).all()


def test_the_folder_is_complete_and_names_no_path(six_modes):
    assert (six_modes.folder / "figures/overview.svg").stat().st_size > 1000
    for name in ("run.json", "server-1.log", "metrics.jsonl", "report.html"):
        text = (six_modes.folder / name).read_text()
        assert text
        assert not re.search(r"[ '\"=]/(root|home|Users|tmp|var|opt)/", text), name


def test_a_dry_run_counts_what_the_server_counts(six_modes, cli):
    printed = cli("run", "six-modes", "--model", "weightless", "--dry-run").stdout
    for arm, row in by_arm(six_modes).iterrows():
        assert re.search(rf"{arm} +3 +{row.requests} +{row.prompt_tokens:,} ", printed)


def test_the_real_model_runs(tmp_path):
    rows = by_arm(run(tmp_path, {"workload": {"conversations": 1, "turns": 3, "result_tokens": 40}}))
    assert (rows.status["correct"], rows.cold["correct"]) == ("ok", "restart")
    assert rows.cache_pct["correct"] > 50


def test_caching_off_is_a_control(tmp_path):
    rows = by_arm(run(tmp_path, "smoke", server__caching=False))
    assert (set(rows.cached_tokens), set(rows.cold)) == ({0}, {"caching off"})


def test_pinning_cures_the_slot_overwrite(tmp_path):
    result = run(tmp_path, "slot-affinity", server__model="weightless", repeats=1)
    rows, slots = by_arm(result), result.requests.groupby("arm").slot.nunique()
    for mib in (0, 8192):
        free, pinned = (f"correct pin_slots={pin} host_cache_mib={mib}" for pin in ("false", "true"))
        assert (slots[free], slots[pinned], rows.slot_affinity_pct[pinned]) == (1, 4, 100)
        later = result.requests[result.requests.turn == 4].groupby("arm").uncached_tokens.mean()
        assert later[free] > 3 * later[pinned]


def test_slots_are_known_under_concurrency_and_no_prompt_is_logged(tmp_path):
    result = run(tmp_path, "smoke", load__concurrency=3, load__pin_slots=True)
    assert result.requests.groupby("conversation").slot.unique().map(list).to_dict() == {
        "c0": [0],
        "c1": [1],
        "c2": [2],
    }
    assert (result.requests.output_tokens > 10).all()
    assert set(by_arm(result).unit) == {"repeat"}
    assert "Find the cause" not in (tmp_path / "server-1.log").read_text()


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"server__context": 512}, UserError, "needs .* tokens, but the context is 512"),
        ({"server__context": 200_000}, UserError, "holds 131,072"),
        ({"server__args": ["--no-such-flag"]}, RunError, r"(?s)log ends with.*--no-such-flag"),
        ({"server__args": ["--no-cache-prompt"], "server__package": "missing"}, UserError, "not a program"),
        ({"server__model": "./missing.gguf"}, UserError, "does not exist"),
    ],
)
def test_a_run_that_cannot_work_says_why(tmp_path, overrides, error, message):
    with pytest.raises(error, match=message):
        run(tmp_path, "smoke", **overrides)
    assert not psutil.Process().children()


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(UserError, match="is busy"):
        run(tmp_path, "smoke", server__port=busy.getsockname()[1])


def test_a_folder_is_never_mixed_or_overwritten(six_modes, tmp_path):
    before = (six_modes.folder / "requests.jsonl").read_bytes()
    with pytest.raises(UserError, match="different config"):
        run(six_modes.folder, "six-modes", server__model="weightless", workload__seed=2)
    run(six_modes.folder, "six-modes", server__model="weightless", server__timeout_s=5)
    assert (six_modes.folder / "requests.jsonl").read_bytes() == before
    with Store(tmp_path / "busy", 1, {}), pytest.raises(UserError, match="Another run"):
        run(tmp_path / "busy", "smoke")
    with pytest.raises(UserError, match="holds other files"):
        run(tmp_path, "smoke")


@pytest.mark.parametrize("blow", ["ctrl-c", "kill -9", "server dies"])
def test_nothing_is_lost_or_counted_twice(tmp_path, cli, blow):
    arguments = ["run", "smoke", "--out", "out", "--set", "workload.result_tokens=600"]
    records = tmp_path / "out/requests.jsonl"
    with subprocess.Popen([*PREFIXBENCH, *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as runner:
        eventually(lambda: records.exists() and b'"round":1' in records.read_bytes())
        runner.send_signal(signal.SIGSTOP)
        children = psutil.Process(runner.pid).children(recursive=True)
        if blow == "server dies":
            children[-1].kill()
        else:
            os.kill(runner.pid, signal.SIGINT if blow == "ctrl-c" else signal.SIGKILL)
        runner.send_signal(signal.SIGCONT)
        assert "Traceback" not in runner.communicate()[1]
    assert runner.returncode != 0
    eventually(lambda: gone(children))
    with records.open("ab") as file:
        file.write(b'{"arm": "dyna')
    statuses = {row["status"] for row in json.loads(cli("report", "out", "--format", "json").stdout)}
    assert statuses == ({"ok", "failed"} if blow == "server dies" else {"incomplete"})
    first_round = records.read_bytes().splitlines()[:4]

    assert cli(*arguments).returncode == 0
    result = prefixbench.load(tmp_path / "out")
    assert len(result.requests) == len(result.requests.drop_duplicates(["arm", "conversation", "turn"])) == 24
    assert list(result.requests.groupby("arm").cached_tokens.first()) == [0, 0]
    assert by_arm(result).new_tokens.notna().all()
    assert by_arm(result).counters_agree.all()
    if blow != "server dies":
        assert records.read_bytes().splitlines()[:4] == first_round
        assert not by_arm(result).timed_apart.any()


def test_arms_take_turns_in_a_varying_order(tmp_path):
    result = run(tmp_path, "smoke", repeats=2, server__host_cache_mib=0)
    firsts = result.requests.groupby(["repeat", "round"]).arm.first()
    assert (len(firsts), set(firsts)) == (6, {"correct", "dynamic_system"})
    assert set(result.passes.cold) == {"flush"}


def test_serve_prints_its_url_and_is_recognised_there(tmp_path):
    with subprocess.Popen(
        [*PREFIXBENCH, "serve", "llamacpp", "--model", "weightless"], stdout=subprocess.PIPE
    ) as serve:
        try:
            result = run(tmp_path, "smoke", server__url=serve.stdout.readline().decode().strip())
            children = psutil.Process(serve.pid).children(recursive=True)
        finally:
            serve.terminate()
    assert (result.meta["servers"]["server-1"]["engine"], set(result.passes.cold)) == ("llamacpp", {"nonce"})
    assert gone(children)


def test_help_imports_nothing_heavy(cli):
    imports = cli("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "argparse" in imports
    assert not re.search(r"pandas|aiohttp|pydantic|numpy", imports)


def test_a_mistake_exits_with_2_and_one_sentence(cli):
    result = cli("run", "six-mode")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "prefixbench: Unknown config file or name 'six-mode': did you mean 'six-modes'?\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_a_server_ends_when_its_guard_is_killed(tmp_path):
    with launched(tmp_path / "log", model="weightless") as (server, _):
        guard = psutil.Process(server.process.pid)
        children = guard.children()
        guard.kill()
        assert children
        eventually(lambda: gone(children))
