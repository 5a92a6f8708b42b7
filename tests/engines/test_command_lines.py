"""The command lines for GPUs and Apple silicon, put to the pinned versions' own parsers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.engines.install import pins, python_env
from prefixbench.engines.parts import launcher_of
from prefixbench.engines.setup import Setup
from prefixbench.engines.sglang import launching as sglang

pytestmark = pytest.mark.engines
PARSERS = {
    "vllm": """
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
validate_parsed_serve_args(make_arg_parser(FlexibleArgumentParser()).parse_args())
""",
    "sglang": """
import argparse
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
parser.parse_args()
""",
    "llama-cpp-python": """
import argparse
from llama_cpp.server.cli import add_args_from_model
from llama_cpp.server.settings import Settings
add_args_from_model(parser := argparse.ArgumentParser(), Settings)
parser.parse_args()
""",
    "mlx": """
import argparse, sys
from mlx_lm import server
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda self: (parse(self), sys.exit(0))
server.main()
""",
}


@pytest.mark.parametrize(
    ("name", "device"), [("vllm", "cuda"), ("sglang", "cuda"), ("llama-cpp-python", "cuda"), ("mlx", "metal")]
)
def test_the_pinned_parser_takes_the_command_line(name, device, monkeypatch, tmp_path):
    here = hardware.device()
    python = python_env(name, pins(name), sglang.UNUSED_ON_CPU if (name, here) == ("sglang", "cpu") else ())
    monkeypatch.setattr(hardware, "device", lambda: device)
    monkeypatch.setattr(hardware, "gpu_ids", lambda: ["0"])
    (tmp_path / "native.jinja").write_text("<|im_start|> enable_thinking tools <tool_call> <function=")
    shutil.copyfile(Path(sglang.__file__).with_name("sgl_kernel_placeholder.py"), tmp_path / "sgl_kernel.py")
    config = ServerConfig(
        engine=name, model="weightless", cache_tokens=65_536, replicas=2, chat_template=str(tmp_path / "native.jinja")
    )
    arguments = launcher_of(Setup(config)).arguments(8000)
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1"}
    for extra, accepted in (([], True), (["--no-such-flag"], False)):
        command = [python, "-c", PARSERS[name], *arguments, *extra]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (result.returncode == 0) == accepted, result.stderr[-2000:]


@pytest.mark.parametrize("device", ["cuda", "metal"])
def test_llama_server_takes_the_command_line(device, tmp_path):
    launcher = launcher_of(Setup(ServerConfig(model="weightless")))
    assert launcher.program.exists()
    launcher.setup.device = device
    command = launcher.command(8000, tmp_path).argv
    assert subprocess.run([*command, "--help"], capture_output=True).returncode == 0
    assert subprocess.run([*command, "--no-such-flag", "--help"], capture_output=True).returncode != 0
