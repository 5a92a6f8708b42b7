"""Keys reach no file or message, wherever a config holds them."""

import json
import subprocess
import sys

import pytest

from helpers import run
from prefixbench.core.errors import RunError, UserError
from prefixbench.engines.install import python_env
from prefixbench.models import OUR_TEMPLATE
from prefixbench.results.redaction import portable
from prefixbench.runner.experiment import load_experiment
from prefixbench.servers import guard
from prefixbench.strategies.six_modes import Correct

KEY = "s3cretvalue"


class Keyed(Correct):
    def __init__(self, api_key: str, headers: dict[str, str], depth: int) -> None:
        super().__init__()


@pytest.mark.parametrize(
    "stored",
    [
        {"extra_body": {"any_name": KEY, "nested": {"deep": [KEY]}, "chat_template_kwargs": {"apiKey": KEY}}},
        {"package": f"vllm @ https://me:{KEY}@wheels.invalid/v.whl?sig={KEY}"},
        {"package": f"git+https://{KEY}@wheels.invalid/v.git"},
        {"on_accelerator": {"server.args": ["--api-key", KEY, KEY, "--api-k", KEY, "-hft", KEY]}},
        {"on_accelerator": {"cases.a.server.extra_body.x": KEY, "server.url": f"http://me:{KEY}@127.0.0.1"}},
        {"cases": {"a": {"sweep": {"server.args": [[f"--api-key {KEY}"], [f"--hf_token={KEY}"]]}}}},
        {"args": ["--loader-config", json.dumps({"aws_secret_access_key": KEY}), f"--s3-password '{KEY} {KEY}'"]},
        {"args": ["--otlp-header", f"Authorization: Basic {KEY}", f"--extra=HF_TOKEN={KEY}", f"Bearer {KEY}"]},
        {"env": {"HF_TOKEN": KEY, "AWS_ACCESS_KEY_ID": KEY, "PROXY": f"http://me:{KEY}@127.0.0.1"}},
        {"label": f'mine(api_key={KEY},headers={{"X": "{KEY}"}},depth=2)'},
    ],
)
def test_a_key_is_hidden_wherever_it_stands(stored):
    assert KEY not in json.dumps(portable(stored))
    assert portable(portable(stored)) == portable(stored)


def test_settings_that_only_sound_secret_are_kept():
    stored = {
        "api_key_env": "MY_KEY",
        "args": ["--max-num-batched-tokens", "512", "--tokenizer", "a/b", "--ssl-keyfile", "k.pem"],
        "extra_body": {"top_k": 5, "reasoning_effort": "low", "chat_template_kwargs": {"mode": "fast"}},
        "template": OUR_TEMPLATE.read_text(),
        "kv_bytes_per_token": 512,
        "package": "vllm @ https://wheels.invalid/v.whl",
        "note": "Unknown key 'a': the first token: late",
    }
    assert portable(stored) == stored


@pytest.mark.parametrize("argument", [f"--api-key {KEY}", f" --hf_token\t{KEY}", f"--metrics --api-key={KEY}"])
def test_a_key_for_a_launched_server_is_refused_without_being_repeated(argument):
    with pytest.raises(UserError, match="saved with the run") as refusal:
        load_experiment({"server": {"args": [argument]}})
    assert KEY not in str(refusal.value)


def test_a_run_sends_its_keys_and_stores_none(tmp_path, fake, capsys):
    server = fake()
    config = {
        "server": {"url": server.url, "extra_body": {"gateway": KEY}},
        "workload": {"conversations": 1, "turns": 2},
        "strategies": [{"test_secrets.Keyed": {"api_key": KEY, "headers": {"X": KEY}, "depth": 2}}],
        "sweep": {"server.extra_body.tenant": [f"{KEY}1", f"{KEY}2"]},
        "on_accelerator": {"server.args": ["--api-key", KEY]},
    }
    result = run(tmp_path, config)
    label = "test_secrets.Keyed(api_key=***,headers=***,depth=2)"
    assert set(result.requests.arm) == {f"{label} tenant=***1", f"{label} tenant=***2"}
    assert {(body["gateway"], body["tenant"]) for body in server.bodies} == {(KEY, f"{KEY}1"), (KEY, f"{KEY}2")}
    assert [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    assert KEY not in capsys.readouterr().err


def test_a_server_that_repeats_its_command_line_leaves_no_key_in_its_log(tmp_path):
    (tmp_path / "scratch").mkdir()
    server = [sys.executable, "-c", "import sys; print('got', sys.argv[2])", "--store-password", KEY]
    command = [sys.executable, "-m", guard.__name__, tmp_path / "log", tmp_path / "scratch", *server]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.wait()
    assert (tmp_path / "log").read_text() == "got ***\n"


def test_installing_from_a_url_shows_and_leaves_no_key(tmp_path, fake, monkeypatch, capsys):
    monkeypatch.setenv("PREFIXBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    server = fake()
    wheel = f"/mine-1.0-py3-none-any.whl?ticket={KEY}"
    with pytest.raises(RunError, match=r"mine-1\.0") as failure:
        python_env("mine", [server.url.replace("//", f"//me:{KEY}@") + wheel])
    assert KEY not in str(failure.value) + capsys.readouterr().err
    assert not any(KEY in path.read_text() for path in tmp_path.glob("engines/*/*.txt"))
