"""The user's own agent as the workload, against a scripted model that has llama.cpp's token counts."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import prefixbench
import real_agents
import tiny_agent
from helpers import by_arm, eventually, gone, launched, run, simulate
from prefixbench.core.files import cached_folder
from prefixbench.misses.explanation import explain
from scripted_model import Answer, ScriptedModel

TINY_AGENT = shlex.join([sys.executable, tiny_agent.__file__])
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
PARTS = "for n in 1 2 3 4; do echo part$n ends > part$n.txt; done"


def next_command(body):
    """Reads the note and then four parts, and writes the note's word if the prompt still holds it."""
    last, prompt = json.dumps(body["messages"][-1]), json.dumps(body["messages"])
    if "was written" in last:
        return None
    if "part4 ends" in last:
        word = re.search(r"the word (\w+)", prompt)
        return f"echo {word[1] if word else 'forgotten'} > answer.txt; echo it was written"
    if part := re.search(r"part(\d) ends", last):
        return f"cat part{int(part[1]) + 1}.txt"
    return "cat part1.txt" if "the word" in last else "cat README.txt"


def follow_the_note(body):
    command = next_command(body) if body.get("tools") else None
    return Answer("Next.", "bash", {"command": command}) if command else Answer("Done.")


def task(name, **fields):
    setup = f"echo Write the word juniper. > README.txt; {PARTS}"
    return {"name": name, "prompt": "Follow the note; $(touch x)", "setup": setup, "check": "true", **fields}


def config(url, tasks, strategies=("correct",), command=TINY_AGENT):
    workload = {"kind": "command", "command": command, "tasks": tasks}
    return {"server": {"url": url, "model": "weightless"}, "workload": workload, "strategies": list(strategies)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with (
        launched(tmp_path_factory.mktemp("server") / "log", model="weightless") as (server, _),
        ScriptedModel(server.url, follow_the_note) as scripted,
    ):
        yield scripted


def test_a_task_that_needs_a_dropped_detail_fails_and_the_report_shows_it(model, tmp_path, cli):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "kept.txt").write_text("the user's own")
    tasks = [
        task("needs-detail", check="grep -q juniper answer.txt"),
        task("any-answer", folder=str(tmp_path / "project"), check="test -f answer.txt -a -f kept.txt -a ! -f x"),
    ]
    result = run(tmp_path / "run", config(model.url, tasks, ["correct", "repair", "sliding_window"]))
    arms = by_arm(result)
    assert list(arms.tasks_solved) == [2, 2, 1]
    assert (arms.verdict["sliding_window"], arms.tasks_lost["sliding_window"]) == ("solves fewer tasks", "needs-detail")
    assert list(arms.turns) == [14, 14, 14]
    assert arms.uncached_tokens["sliding_window"] > arms.uncached_tokens["correct"]
    assert arms.wait_s.notna().all() and arms.mean_ttft_s.isna().all()  # the agent does not stream
    first = result.requests[result.requests.turn == 0]
    assert len(first) == 6 and (first.cached_tokens < first.prompt_tokens / 2).all()
    assert [path.name for path in (tmp_path / "project").iterdir()] == ["kept.txt"]
    assert "Follow the note" not in (tmp_path / "run" / "run.json").read_text()
    assert "history_dropped" in {row["cause"] for row in explain(tmp_path / "run").requests}
    printed = " ".join(cli("report", "run").stdout.split())
    assert "solves fewer tasks" in printed and " 1/2 " in printed
    assert "With sliding_window, the agent solves only 1 of 2 tasks, against 2 with" in printed


def test_an_agent_past_its_limit_is_stopped_with_all_that_it_started(model, tmp_path):
    ask_once = (
        "from urllib.request import *; import os; urlopen(os.environ['PREFIXBENCH_URL'] + '/chat/completions', {})"
    )
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
    command = (
        f"sleep 600 & echo $! > {tmp_path}/pid; {shlex.join([sys.executable, '-Sc', ask_once.format(body)])}; wait"
    )
    result = run(tmp_path / "run", config(model.url, [task("slow", time_limit_s=5)], command=command))
    assert (list(result.tasks.solved), list(result.tasks.timed_out)) == ([False], [True])
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or gone([psutil.Process(pid)]))


def test_an_agent_that_never_reaches_the_proxy_fails_the_arm(model, tmp_path):
    result = run(tmp_path / "run", config(model.url, [task("passes anyway")], command="no-such-agent"))
    (arm,) = result.summary().itertuples()
    assert (arm.status, arm.tasks) == ("failed", 0)
    assert "sent no request" in arm.error
    assert "no-such-agent" in (tmp_path / "run" / "text" / "task_output.jsonl").read_text()


@pytest.mark.parametrize(
    ("start", "changes", "message"),
    [
        (simulate, {}, "cannot be simulated"),
        (run, {"load__concurrency": 2}, "one task at a time"),
        (run, {"server__replicas": 2}, "a single server"),
        (run, {"workload__command": None}, "has no command"),
        (run, {"workload__tasks": [task("a", folder="absent")]}, "does not exist"),
        (run, {"workload__tasks": [task("a"), task("a")]}, "two tasks are called"),
    ],
)
def test_what_cannot_work_is_refused_before_a_server_starts(start, changes, message, tmp_path):
    with pytest.raises(prefixbench.UserError, match=message):
        start(tmp_path / "run", config(None, [task("a")]), **changes)
    assert not (tmp_path / "run").exists()


def solve_shipped_task(body):
    """Gives the right commands for the shipped tasks, as long as the prompt holds what they need."""
    prompt, last = json.dumps(body["messages"]), json.dumps(body["messages"][-1])
    fixes = {
        "page_count": "sed -i 's|items //|(items + per_page - 1) //|' paging.py",
        "load_cfg": "sed -i s/load_cfg/load_settings/ *.py",
        "access.log": "awk '$4 == 500 {print $2}' access.log > answer.txt",
    }
    command = next((f"{fix}; echo it was written" for word, fix in fixes.items() if word in prompt), None)
    if "was written" in last:
        command = SUBMIT
    elif command is None:
        command = re.sub(r"cat part(\d).txt", r"cat part\1.txt; echo part\1 ends", next_command(body))
    return Answer("Next.", "bash", {"command": command})


def run_mini_swe_agent(folder, path):
    os.environ["PATH"] = path
    (folder / "home").mkdir()
    clean = f"env -i HOME={folder / 'home'} PATH={path}"
    passed = " ".join(f'{name}="${name}"' for name in ("OPENAI_API_KEY", "OPENAI_API_BASE"))
    shipped = prefixbench.runner.experiment.load_experiment("mini-swe-agent").config.workload.command
    with (
        launched(folder / "server.log", model="weightless", context=16384) as (server, _),
        ScriptedModel(server.url, solve_shipped_task) as model,
    ):
        command = f"{clean} {passed} {shipped}"
        run(folder / "run", "mini-swe-agent", server__url=model.url, workload__command=command)


@pytest.mark.agents
def test_mini_swe_agent_runs_the_shipped_tasks(tmp_path):
    if not real_agents.can_isolate():
        pytest.skip("agents run only in a network namespace, which needs Linux and unshare")

    def install(folder):
        uv = [sys.executable, "-m", "uv"]
        subprocess.run([*uv, "venv", "--quiet", "--relocatable", "--allow-existing", folder], check=True)
        subprocess.run([*uv, "pip", "install", "--quiet", "--python", folder, "mini-swe-agent==2.4.6"], check=True)

    programs = Path(cached_folder("agents/mini-swe-agent-2.4.6", install)) / "bin"
    with launched(tmp_path / "download.log", model="weightless"):  # while there is still a network
        pass
    real_agents.on_loopback_alone(run_mini_swe_agent, tmp_path, f"{programs}:/usr/bin:/bin")
    arms = by_arm(prefixbench.load(tmp_path / "run"))
    assert arms.tasks_solved.to_dict() == {"correct": 4, "repair": 4, "tokenpilot": 4, "sliding_window": 3}
    assert arms.tasks_lost["sliding_window"] == "early-detail"
