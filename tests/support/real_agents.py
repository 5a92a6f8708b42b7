"""Installs real coding agents, and runs them with an empty home folder, a clean environment and dummy keys.

Run them only inside `on_loopback_alone`, where they can reach nothing but the servers that the test starts.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prefixbench.core.files import cached_folder
from prefixbench.core.writer import Writer
from prefixbench.engines.install import conda_prefix

CONTEXT = 32768
FILE = "retries.py"  # in each agent's working folder
FILE_TEXT = "MOST_RETRIES = 7\n"
LONG_FILE = "notes.txt"
DETAIL = "the vault opens on a rainy day"  # in the middle of the long file, where a shortened copy lacks it
LONG_TEXT = "\n".join([Writer(1).prose(450), DETAIL, Writer(2).prose(450)]).replace(". ", ".\n")
TURN_TIMEOUT_S = 180
# A new network namespace holds only loopback. When the command ends, all that it started ends too.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@dataclass(frozen=True)
class Setup:
    files: dict[str, str]  # under the home folder
    env: dict[str, str]
    first_turn: list[str]  # the task follows these arguments
    later_turn: list[str]


@dataclass(frozen=True)
class Agent:
    package: str
    api: str
    setup: Callable[[str], Setup]  # from the base URL, which ends in /v1


def _pi(api, url):
    model = {"id": "weightless", "contextWindow": CONTEXT, "maxTokens": 64}
    base_url = url.removesuffix("/v1") if api == "anthropic-messages" else url
    provider = {"baseUrl": base_url, "api": api, "apiKey": "dummy", "models": [model]}
    files = {".pi/agent/models.json": json.dumps({"providers": {"local": provider}})}
    command = ["pi", "--provider", "local", "--model", "weightless", "-p"]
    env = {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"}
    return Setup(files, env, command, [*command, "-c"])


def _opencode(url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": "dummy"},
        "models": {"weightless": {"limit": {"context": CONTEXT, "output": 64}}},
    }
    config = {"autoupdate": False, "share": "disabled", "model": "local/weightless", "provider": {"local": provider}}
    features = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE")
    env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features}
    files = {".config/opencode/opencode.json": json.dumps(config)}
    return Setup(files, env, ["opencode", "run"], ["opencode", "run", "-c"])


def _codex(url):
    config = f"""
        model = "weightless"
        model_provider = "local"
        model_context_window = {CONTEXT}
        model_providers.local = {{name = "local", base_url = "{url}", env_key = "DUMMY_KEY", wire_api = "responses"}}
        approval_policy = "never"
        sandbox_mode = "read-only"
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
    """
    command = ["codex", "exec"]
    return Setup({".codex/config.toml": config}, {"DUMMY_KEY": "dummy"}, command, [*command, "resume", "--last"])


PI = "@earendil-works/pi-coding-agent@1.12.0"
AGENTS = {
    "pi-chat": Agent(PI, "chat", partial(_pi, "openai-completions")),
    "pi-responses": Agent(PI, "responses", partial(_pi, "openai-responses")),
    "pi-messages": Agent(PI, "messages", partial(_pi, "anthropic-messages")),
    "opencode": Agent("opencode-ai@1.19.5", "chat", _opencode),
    "codex": Agent("@openai/codex@0.177.4", "responses", _codex),
}


def install(agent):
    """Installs an agent once, which needs the network. Gives the PATH to run it with."""
    node = conda_prefix("node", "nodejs 22.*") / "bin"

    def build(folder):
        command = [node / "npm", "install", "--prefix", folder, "--no-audit", "--no-fund", agent.package]
        subprocess.run(command, env=os.environ | {"PATH": f"{node}:{os.environ['PATH']}"}, check=True)

    folder = cached_folder(f"agents/{agent.package.rpartition('/')[2]}", build)
    return f"{folder / 'node_modules' / '.bin'}:{node}:/usr/bin:/bin"


def converse(agent, url, folder, tasks):
    """Gives the agent each task in turn, in one session, under `folder`. Returns what it printed for each."""
    home, work, setup = folder / "home", folder / "work", agent.setup(url)
    files = {home / name: text for name, text in setup.files.items()}
    for path, text in {work / FILE: FILE_TEXT, work / LONG_FILE: LONG_TEXT, **files}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    env = {"HOME": str(home), "PATH": install(agent), **setup.env}
    run = partial(subprocess.run, cwd=work, env=env, stdin=subprocess.DEVNULL, timeout=TURN_TIMEOUT_S, check=True)
    run(["git", "init", "--quiet"])
    commands = [[*(setup.later_turn if number else setup.first_turn), task] for number, task in enumerate(tasks)]
    return [run(command, stdout=subprocess.PIPE, text=True).stdout for command in commands]


def can_isolate():
    return sys.platform == "linux" and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def on_loopback_alone(function, *arguments):
    """Calls a module's function in a new process that has no network but its own loopback, and gives the result."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "call.pickle"
        exchange.write_bytes(pickle.dumps((function, arguments)))
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # where the function's module is found
        subprocess.run([*UNSHARE, sys.executable, __file__, exchange], env=env, check=True)
        return pickle.loads(exchange.read_bytes())


def _call_inside(exchange):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _call_inside(Path(sys.argv[1]))
