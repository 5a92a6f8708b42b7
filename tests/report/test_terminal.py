import re
import shlex
import socket
import sys

import pytest

from prefixbench.cli.arguments import parser
from prefixbench.core import console
from prefixbench.core.errors import UserError
from prefixbench.core.waiting import waiting


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["--version"])
    assert re.fullmatch(r"prefixbench \d\S+\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("record --url nonsense --out log.jsonl", "--url cannot be used: write the URL in full"),
        ("record --url http://127.0.0.1:{port} --out log.jsonl --port {port}", "choose another, or give none."),
        ("serve nonsense", "The engine 'nonsense' cannot be used"),
        ("run smoke --set 'workload={{kind: agent, task: Read, root_dir: nowhere}}'", "give the agent one to read."),
    ],
)
def test_a_message_names_nothing_that_its_command_lacks(tmp_path, monkeypatch, line, said):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(UserError) as refusal:
        args = parser().parse_args(shlex.split(line.format(port=busy.getsockname()[1])))
        args.execute(args)
    assert said in str(refusal.value)
    assert "server." not in str(refusal.value)
    assert all(option in line for option in re.findall(r"--[\w-]+", str(refusal.value)))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_timed_step_is_named_before_it_begins_on_a_terminal_alone(monkeypatch, is_terminal):
    said = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(console, "say", said.append)
    with waiting("Checking", is_timed=True):
        assert said == ["Checking"] * is_terminal
