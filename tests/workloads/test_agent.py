import json
import os

import pytest

from fake_server import DONE, event
from helpers import run
from prefixbench import UserError
from prefixbench.cli import live_view
from prefixbench.workloads import file_tools
from prefixbench.workloads.file_tools import FileTools


@pytest.fixture
def root(tmp_path):
    for name, text in {"root/src/a.py": "one\nTwo\nthree\n", "root/.env": "two", "root-next/secret.py": "two"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "root/link.py").symlink_to(tmp_path / "root-next/secret.py")
    (tmp_path / "root/outside").symlink_to(tmp_path / "root-next")
    (tmp_path / "root/loop").symlink_to("loop")
    os.mkfifo(tmp_path / "root/pipe.py")
    return tmp_path / "root"


def test_the_tools_read_find_and_search(root):
    tools = FileTools(root)
    assert tools.call("read_file", {"file_path": "src/a.py", "offset": "1", "size": 1, "extra": 0})["content"] == "Two"
    assert tools.call("find", {"pattern": "*.py"})["matches"] == ["src/a.py"]
    assert tools.call("grep", {"pattern": "tw+o"})["matches"] == [{"file": "src/a.py", "line_num": 2, "line": "Two"}]


@pytest.mark.parametrize("path", ["../root-next/secret.py", "link.py", "outside/secret.py", "pipe.py", "loop", "\0"])
def test_nothing_outside_the_root_is_read(root, path):
    tools = FileTools(root)
    for given in (path, f"{root}/{path}"):
        assert not tools.call("read_file", {"file_path": given})["success"]
        assert not tools.call("grep", {"pattern": ".", "file_path": given})["success"]
    assert not tools.call("find", {"pattern": "*", "directory": "outside"})["success"]


def test_the_tools_are_bounded_in_size_and_time(root, monkeypatch):
    (root / "big.txt").write_text(("a" * 60 + "!\n") * 5000)
    tools = FileTools(root)
    for name, arguments in (("read_file", {"file_path": "big.txt"}), ("grep", {"pattern": "a"})):
        result = tools.call(name, arguments)
        assert result["truncated"]
        assert len(json.dumps(result)) < 11_000
    monkeypatch.setattr(file_tools, "TIME_LIMIT_S", 0.2)
    assert "took more than" in tools.call("grep", {"pattern": "(a|aa)+$"})["error"]
    assert "too large" in tools.call("grep", {"pattern": "(a{9999}){9999}"})["error"]


def test_the_agent_runs_calls_until_a_reply_has_none_and_its_trajectory_replays(root, tmp_path, fake, cli):
    steps = [("find", '{"pattern": "*.py"}'), ("read_file", "{broken"), ("rm", "{}"), ("read_file", "{}")]

    def script(body, _):
        if "Which file?" not in str(body):
            return None
        done = sum(message["role"] == "tool" for message in body["messages"])
        *_, usage, _ = server.usual_reply(body)
        if done == len(steps):
            return [event({"content": "It is a.py."}, "stop"), usage, DONE]
        call = {"index": 0, "id": f"c{done}", "function": dict(zip(("name", "arguments"), steps[done], strict=True))}
        return [event({"tool_calls": [call]}, "tool_calls"), usage, DONE]

    server = fake(script=script)
    result = cli(
        "agent", "--mode", "correct", "--task", "Which file?", "--root-dir", root, "--url", server.url, "--out", "live"
    )
    assert result.returncode == 0
    assert "It is a.py." in result.stdout
    assert "iteration 5: TTFT" in result.stderr
    results = [json.loads(message["content"]) for message in server.bodies[-1]["messages"] if message["role"] == "tool"]
    assert [each["success"] for each in results] == [True, False, False, False]
    assert "Which file?" not in (tmp_path / "live/run.json").read_text()
    replayed = run(
        tmp_path / "again", {"server": {"model": "weightless"}, "workload": {"path": str(tmp_path / "live")}}
    )
    assert list(replayed.requests.status) == ["ok"] * 5


def test_the_menu_needs_a_terminal(monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: False)
    with pytest.raises(UserError, match="--mode"):
        live_view.chosen_strategies(None, False)
    assert len(live_view.chosen_strategies(None, True)) == 6
    answers = iter(["9", " 2"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: next(answers))
    assert live_view.chosen_strategies(None, False) == ["dynamic_system"]
