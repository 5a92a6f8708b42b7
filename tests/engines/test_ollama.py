"""Runs against a real Ollama, which drops old messages from a long prompt and answers all the same."""

import os
import subprocess

import pytest

from helpers import by_arm, eventually, launched, run
from prefixbench import UserError
from prefixbench.core.messages import assistant, user
from prefixbench.core.ports import LOOPBACK, free_port
from prefixbench.core.requests import Request
from prefixbench.core.truncation import too_short
from prefixbench.core.writer import Writer
from prefixbench.engines.install import conda_prefix
from prefixbench.models import find_model
from prefixbench.models.shape import Kind
from prefixbench.report.content import run_report
from prefixbench.servers.checks import Checks

pytestmark = pytest.mark.engines
CONTEXT = 4096
TURNS = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}%s<|im_end|>
{{ end }}<|im_start|>assistant
"""
CALLS = (
    '{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}'
)
TEMPLATES = {"with-tools": "{{ range .Tools }}{{ . }}\n{{ end }}" + TURNS % CALLS, "no-tools": TURNS % ""}
CONFIG = {"workload": {"conversations": 2, "turns": 3}, "strategies": ["correct", "dynamic_system"]}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home, address = tmp_path_factory.mktemp("ollama"), f"{LOOPBACK}:{free_port()}"
    program = conda_prefix("ollama", "ollama * cpu*") / "bin" / "ollama"
    env = {"HOME": str(home), "PATH": os.defpath, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_CONTEXT_LENGTH"] = str(CONTEXT)
    weights = find_model("weightless").gguf("q8_0")
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([program, "serve"], env=env, stderr=log, stdout=log) as server,
    ):
        try:
            eventually(lambda: subprocess.run([program, "list"], env=env, capture_output=True).returncode == 0)
            for name, template in TEMPLATES.items():
                (home / "Modelfile").write_text(f'FROM {weights}\nTEMPLATE """{template}"""\nPARAMETER num_thread 1\n')
                subprocess.run([program, "create", name], cwd=home, env=env, capture_output=True, check=True)
            yield f"http://{address}"
        finally:
            server.terminate()


def test_it_is_recognised_and_given_its_own_advice(url, tmp_path):
    result = run(tmp_path, CONFIG, server__url=url, server__model="with-tools")
    assert set(by_arm(result).status) == {"ok"}
    notes = " ".join(run_report(result).notes)
    assert "--enable-prompt-tokens-details" not in notes
    assert "Ollama" in notes or result.requests.cached_tokens.notna().all()


def test_a_cut_is_caught_though_the_count_looks_sound(url, tmp_path):
    def history(turns):
        pairs = [(user(Writer(turn).prose(400)), assistant("Noted.")) for turn in range(turns)]
        return Request([*(message for pair in pairs for message in pair), user("Go on.")])

    with launched(tmp_path / "log", url=url, model="with-tools") as (server, wait):
        assert (server.facts.name, server.resolved.context, server.resolved.kind) == ("ollama", CONTEXT, Kind.PLAIN)
        wait(Checks(server).require_fit("arm", history(7)))
        reply = wait(server.send(history(12)))
        assert (reply.error, too_short(history(12), reply), reply.prompt_tokens < CONTEXT) == (None, False, True)
        with pytest.raises(UserError, match="OLLAMA_CONTEXT_LENGTH"):
            wait(Checks(server).require_fit("arm", history(12)))


def test_a_model_without_a_tool_template_is_told_so(url, tmp_path):
    with pytest.raises(UserError, match=r"TEMPLATE renders \.Tools"):
        run(tmp_path, CONFIG, server__url=url, server__model="no-tools")
