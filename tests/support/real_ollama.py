"""Starts a real Ollama on loopback, with a model for each of two templates."""

import contextlib
import os
import subprocess

from helpers import eventually
from prefixbench.core.ports import LOOPBACK, free_port
from prefixbench.engines.install import conda_prefix
from prefixbench.models import find_model

CONTEXT = 4096
TURNS = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}%s<|im_end|>
{{ end }}<|im_start|>assistant
"""
CALLS = (
    '{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}'
)
TEMPLATES = {"with-tools": "{{ range .Tools }}{{ . }}\n{{ end }}" + TURNS % CALLS, "no-tools": TURNS % ""}


@contextlib.contextmanager
def ollama(home):
    """Gives its URL."""
    address = f"{LOOPBACK}:{free_port()}"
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
