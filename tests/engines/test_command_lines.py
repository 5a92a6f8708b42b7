"""On made-up GPUs and Macs, each engine gives a command line that fits and that its parser takes, or one sentence."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import eventually
from made_up_hardware import MACHINES, Machine, made_up, write_program
from prefixbench import UserError, models
from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.engines import requirements
from prefixbench.engines.checking import check_server
from prefixbench.engines.command import Command
from prefixbench.engines.install import pins, python_env
from prefixbench.engines.llamacpp import launching as llamacpp
from prefixbench.engines.parts import launcher_of
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.sglang import launching as sglang
from prefixbench.engines.user_flags import UserFlags
from prefixbench.engines.vllm import launching as vllm
from prefixbench.models import Model, hub
from prefixbench.models.defaults import known_shape
from prefixbench.runner.dry_run import dry_run
from prefixbench.runner.experiment import load_experiment
from prefixbench.servers.process import Process

GIB = 2**30
ENGINES = ("llamacpp", "vllm", "sglang", "llama-cpp-python", "mlx")
SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# The sizes, the size of a head, and the GiB of 16-bit weights and of 32,768 cached tokens.
MODELS = {
    "4B": ((36, 2560, 9728, 32, 8), 128, 7.5, 4.5),
    "1.5B": ((28, 1536, 8960, 12, 2), 128, 2.88, 0.875),
    "0.5B": ((24, 896, 4864, 14, 2), 64, 0.92, 0.375),
}
PLAIN = "<|im_start|> tools <tool_call> {{ text.split('<think>') }} {% if add_generation_prompt %}assistant{% endif %}"
ALWAYS_THINKS = "<|im_start|> tools <tool_call> {% if add_generation_prompt %}assistant\n<think>\n{% endif %}"
SWITCHED = (
    "<|im_start|> tools <tool_call> <function= {% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
)
NEMOTRON = "{% set truncate_history_thinking = true %}" + SWITCHED
# What each engine does on each machine: the size of the default model, or words of its refusal.
NO_MLX, NO_MAC = "not launched on an NVIDIA", "not launched on Apple"
EXPECTED = {
    "8 GB": ("1.5B", "1.5B", "1.5B", "1.5B", NO_MLX),
    "12 GB": ("4B", "1.5B", "1.5B", "4B", NO_MLX),
    "16 GB": ("4B", "4B", "4B", "4B", NO_MLX),
    "24 GB": ("4B", "4B", "4B", "4B", NO_MLX),
    "8 x 80 GB": ("4B", "4B", "4B", "4B", NO_MLX),
    "old driver": ("4B", "driver 580", "driver 580", "4B", NO_MLX),
    "no nvcc": ("4B", "4B", "4B", "needs nvcc", NO_MLX),
    "no compiler": ("4B", "install gcc", "install g++", "install g++", NO_MLX),
    "ROCm": ("135M", "ROCm", "135M", "135M", "135M"),
    "16 GB Mac": ("1.5B", NO_MAC, NO_MAC, "1.5B", "1.5B"),
    "64 GB Mac": ("4B", NO_MAC, NO_MAC, "4B", "4B"),
}


def size_of(name):
    return re.search(r"-([\d.]+[BM])-", name)[1]


def write_model(folder, size="4B", template=PLAIN, **changes):
    sizes, head_size, *_ = MODELS[size]
    config = dict(zip(SIZE_KEYS, sizes, strict=True)) | {"head_dim": head_size, "vocab_size": 151_936}
    config |= {"tie_word_embeddings": True, "torch_dtype": "bfloat16", "max_position_embeddings": 32_768}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "model.safetensors").touch()
    return folder


class Launches:
    """Makes command lines. Models are stand-in folders, nothing is installed, and each download is noted."""

    def __init__(self, folder, patch):
        self.folder, self.fetched = folder, []
        patch.setattr("prefixbench.engines.setup.find_model", self._find_model)
        patch.setattr(Model, "gguf", lambda model, *_: model.path / "model.gguf")
        patch.setattr(llamacpp, "conda_prefix", lambda *_: folder)
        patch.setattr(hub, "fetch", lambda *_: pytest.fail("it downloads"))
        patch.setattr(requirements, "require_python_headers", lambda _: None)
        patch.setattr(sglang, "FIRST_PYTHON_WITHOUT_WHEEL", (4, 0))
        patch.setattr("importlib.util.find_spec", lambda _: None)

    def _find_model(self, name):
        if Path(name).is_dir():
            return Model(name, Path(name))
        self.fetched.append(name)
        if name == models.CPU_MODEL:
            return Model(name, write_model(self.folder / "cpu", "0.5B", torch_dtype="float32"))
        return Model(name, write_model(self.folder / size_of(name), size_of(name)))

    def launcher(self, engine, replica=0, **settings):
        config = ServerConfig(engine=engine, **settings)
        check_server(config)
        return launcher_of(Setup(config, replica=replica))

    def arguments(self, engine, replica=0, **settings):
        launcher = self.launcher(engine, replica, **settings)
        return launcher.command(8000, self.folder).argv[1:] if engine == "llamacpp" else launcher.arguments(8000)

    def flags(self, engine, replica=0, **settings):
        return UserFlags(self.arguments(engine, replica, **settings))


@pytest.fixture
def on(tmp_path, request):
    """Moves the test to a made-up machine."""

    def move(machine):
        manager = made_up(MACHINES.get(machine, machine), tmp_path / "bin")
        launches = Launches(tmp_path, manager.__enter__())
        request.addfinalizer(lambda: manager.__exit__(None, None, None))
        return launches

    return move


def assert_fits(engine, given, machine, size):
    *_, weights_gib, cache_gib = MODELS[size]
    if engine in ("llamacpp", "llama-cpp-python"):
        weights_gib *= 8.5 / 16
    free_gib = machine.mac_gib * 0.75 or (machine.gpu_mib - machine.used_mib) / 1024
    assert given.number("--ctx-size", "--max-model-len", "--context-length", "--n_ctx") in (32_768, None)
    assert weights_gib + cache_gib + 1 < free_gib
    if engine == "vllm":
        claimed_gib = given.number("--gpu-memory-utilization") * machine.gpu_mib / 1024
        assert weights_gib + cache_gib + 1.5 < claimed_gib < free_gib - 0.5
    if engine == "sglang":
        share = given.number("--mem-fraction-static")
        pool_gib = share * (free_gib - 0.6) if share else free_gib - (5.6 if free_gib < 20 else 9.1)
        assert weights_gib + cache_gib < pool_gib < free_gib - 2
    if engine == "mlx":
        assert cache_gib < given.number("--prompt-cache-bytes") / GIB < free_gib - weights_gib - 1
    if engine == "llamacpp" and machine.mac_gib:
        assert weights_gib + cache_gib + given.number("--cache-ram") / 1024 < machine.mac_gib - 5
    if engine == "llamacpp" and machine.gpu_mib:
        assert given.value("--device") == "CUDA0"


@pytest.mark.parametrize("machine", MACHINES)
def test_the_default_fits_or_is_refused_before_any_download(machine, on):
    launches = on(machine)
    for engine, expected in zip(ENGINES, EXPECTED[machine], strict=True):
        launches.fetched.clear()
        if expected in (*MODELS, "135M"):
            given = launches.flags(engine)
            assert set(map(size_of, launches.fetched)) == {expected}, engine
            if expected in MODELS:
                assert_fits(engine, given, MACHINES[machine], expected)
        else:
            with pytest.raises(UserError, match=re.escape(expected)) as refusal:
                launches.arguments(engine)
            assert not re.search(r"\n|\. ", str(refusal.value)), "more than one sentence"
            assert not launches.fetched
    assert ("ROCm" in (hardware.unused_gpu() or "")) == (machine == "ROCm")


@pytest.mark.parametrize("size", MODELS)
def test_the_written_sizes_of_a_default_model_are_those_of_its_config(size, tmp_path):
    read = Model(size, write_model(tmp_path, size)).shape
    written = known_shape(models.ACCELERATOR_MODEL if size == "4B" else f"Qwen/Qwen2.5-{size}-Instruct")
    assert written.kv_bytes_per_token(2) == read.kv_bytes_per_token(2)
    assert written.weight_bytes == pytest.approx(read.weight_bytes, rel=0.005)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_model_that_does_not_fit_is_refused_with_a_context_that_does(engine, on):
    launches = on("12 GB")
    with pytest.raises(UserError, match=r"7\.5 GiB for its weights and 4\.5 GiB for 32,768 tokens") as refusal:
        launches.arguments(engine, model=models.ACCELERATOR_MODEL)
    assert not launches.fetched
    context = int(re.search(r"server.context to (\d+)", str(refusal.value))[1])
    assert launches.arguments(engine, model=models.ACCELERATOR_MODEL, context=context)
    with pytest.raises(UserError):
        launches.arguments(engine, model=models.ACCELERATOR_MODEL, context=context + 1024)
    assert launches.arguments(engine, model=models.ACCELERATOR_MODEL, args=["--cpu-offload-gb", "4"])


def test_slots_and_other_programs_count(on):
    launches = on(Machine(24_564, used_mib=9000))
    with pytest.raises(UserError, match=r"4 × 32,768 tokens.*lower server.slots.*stop the other programs"):
        launches.arguments("llamacpp", slots=4)
    assert launches.flags("vllm").number("--gpu-memory-utilization") == 0.6


def test_the_slots_that_a_load_needs_count_before_any_server_starts(on):
    launches = on("16 GB")
    experiment = load_experiment({"workload": {"conversations": 4}, "load": {"concurrency": 4}}, {})
    with pytest.raises(UserError, match=r"4 × 32,768 tokens.*load\.concurrency"):
        asyncio.run(dry_run(experiment))
    assert not launches.fetched


@pytest.mark.parametrize("engine", ["llamacpp", "llama-cpp-python"])
def test_a_dry_run_fetches_no_gguf_file(engine, on):
    launches = on("24 GB")
    assert asyncio.run(dry_run(load_experiment("smoke", {"server.engine": engine, "server.model": None}))).arms
    assert set(launches.fetched) == {models.ACCELERATOR_MODEL}


def test_a_servers_own_tools_are_on_its_path(tmp_path):
    """SGLang compiles kernels with a bare `ninja`, which lies beside its interpreter."""
    write_program(tmp_path / "ninja", "#!/bin/sh\necho its own ninja\n")
    python = write_program(tmp_path / "python", "#!/bin/sh\nninja\n")
    (scratch := tmp_path / "scratch").mkdir()
    process = Process(Command([str(python)]), tmp_path / "log", scratch)
    eventually(lambda: not process.alive)
    process.stop()
    assert "its own ninja" in process.log.read_text()


def test_a_large_model_takes_as_many_gpus_as_it_needs(on, tmp_path):
    launches = on("8 x 80 GB")
    large = str(write_model(tmp_path / "large", intermediate_size=400_000))  # 208 GiB in 16 bits
    assert launches.flags("llamacpp", model=large).value("--device") == "CUDA0,CUDA1"
    for engine in ("vllm", "sglang"):
        with pytest.raises(UserError, match="--tensor-parallel-size"):
            launches.arguments(engine, model=large)
        assert launches.arguments(engine, model=large, args=["--tensor-parallel-size", "4"])
    with pytest.raises(UserError, match=r"use server\.replicas"):
        launches.arguments("sglang", args=["--dp-size=2"])


def test_sglang_needs_no_nvcc(on):
    given = on("no nvcc").flags("sglang")
    assert (given.value("--attention-backend"), given.value("--sampling-backend")) == ("triton", "pytorch")


@pytest.mark.parametrize(("capability", "precision"), [(8.9, "bfloat16"), (7.5, "float16")])
def test_vllm_and_sglang_get_and_record_the_same_precision(capability, precision, on, tmp_path):
    launches = on(Machine(24_564, capability=capability))
    for engine in ("vllm", "sglang"):
        assert launches.flags(engine).value("--dtype") == precision
        assert launches.launcher(engine).completed(Resolved(precision="auto"), tmp_path).precision == precision


@pytest.mark.parametrize(
    ("template", "for_vllm", "for_sglang", "sglang_tools"),
    [
        (PLAIN, None, None, "qwen"),
        (ALWAYS_THINKS, "deepseek_r1", "auto", "qwen"),
        (SWITCHED, "qwen3", "auto", "auto"),
        (NEMOTRON, "nemotron_v3", "auto", "auto"),
    ],
)
def test_parsers_follow_the_template(template, for_vllm, for_sglang, sglang_tools):
    assert (vllm.reasoning_parser(template), sglang.reasoning_parser(template)) == (for_vllm, for_sglang)
    assert sglang.tool_parser(template) == sglang_tools


@pytest.mark.parametrize(("engine", "old", "new"), [("vllm", "0.11.2", "0.36.0"), ("sglang", "0.5.15", "1.0.1")])
def test_an_old_installed_engine_is_refused(engine, old, new, on, tmp_path):
    launches = on("old driver")  # the user's own build may suit it
    write_program(tmp_path / "bin" / engine)
    write_program(tmp_path / "bin" / "python", f"#!/bin/sh\necho {old}\n")
    with pytest.raises(UserError, match=f"The installed {engine} is {old}"):
        launches.arguments(engine)
    write_program(tmp_path / "bin" / "python", f"#!/bin/sh\necho {new}\n")
    assert launches.arguments(engine)


@pytest.mark.parametrize(("answer", "refusal"), [("--ctx-size", "too old"), ("--ctx-size --cache-ram", "finds no GPU")])
def test_a_llama_server_that_is_old_or_lacks_cuda_is_refused(answer, refusal, on, tmp_path):
    launches = on("24 GB")
    write_program(tmp_path / "bin" / "llama-server", f"#!/bin/sh\necho {answer}\n")
    with pytest.raises(UserError, match=refusal):
        launches.arguments("llamacpp")


def test_missing_python_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    with pytest.raises(UserError, match="python3-dev"):
        requirements.require_python_headers("vLLM")


# Each defines parse(), which reads sys.argv.
PARSERS = {
    "vllm": """
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
def parse():
    given = parser.parse_args(sys.argv[1:])
    validate_parsed_serve_args(given)
    assert not given.reasoning_parser or given.reasoning_parser in ReasoningParserManager.list_registered()
""",
    "sglang": """
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
parse = parser.parse_args
""",
    "llama-cpp-python": """
from llama_cpp.server.cli import add_args_from_model
from llama_cpp.server.settings import Settings
add_args_from_model(parser := argparse.ArgumentParser(), Settings)
parse = parser.parse_args
""",
    "mlx": """
from mlx_lm import server
parse_args = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda self: (parse_args(self), sys.exit(0))
parse = server.main
""",
    # A build for the CPU knows no CUDA0, so `none` stands in for it.
    "llamacpp": """
program = os.environ["LLAMA_SERVER"]
def parse():
    words = ["none" if word.startswith("CUDA") else word for word in sys.argv[1:]]
    sys.exit(subprocess.run([program, *words, "--help"], stdout=subprocess.DEVNULL).returncode)
""",
}
PARSE_ALL = """
accepted = []
for line in json.load(sys.stdin):
    sys.argv[1:] = line
    try:
        parse()
        accepted.append(True)
    except SystemExit as end:
        accepted.append(not end.code)
print(json.dumps(accepted))
"""


def all_lines(engine, folder):
    thinkers = [
        write_model(folder / f"m{n}", "0.5B", text) for n, text in enumerate((ALWAYS_THINKS, SWITCHED, NEMOTRON))
    ]
    settings = [{}, {"context": 4096, "cache_tokens": 8192, "replicas": 2}, *({"model": str(m)} for m in thinkers)]
    lines = []
    for number, (name, machine) in enumerate(MACHINES.items()):
        if EXPECTED[name][ENGINES.index(engine)] in MODELS:
            with made_up(machine, folder / f"bin{number}") as patch:
                launches = Launches(folder, patch)
                lines += [
                    launches.arguments(engine, **each)
                    for each in (settings if machine.gpus > 1 or machine.mac_gib == 64 else [{}])
                ]
    return lines


@pytest.mark.engines
@pytest.mark.parametrize("engine", ENGINES)
def test_the_pinned_parser_takes_every_command_line(engine, tmp_path):
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1"}
    if engine == "llamacpp":
        python = sys.executable
        environment["LLAMA_SERVER"] = str(launcher_of(Setup(ServerConfig())).program)
    else:
        unused = sglang.UNUSED_ON_CPU if (engine, hardware.device()) == ("sglang", "cpu") else ()
        python = python_env(engine, pins(engine), unused)
    shutil.copyfile(Path(sglang.__file__).with_name("sgl_kernel_placeholder.py"), tmp_path / "sgl_kernel.py")
    lines = all_lines(engine, tmp_path)
    script = "import argparse, json, os, subprocess, sys" + PARSERS[engine] + PARSE_ALL
    given = json.dumps([*lines, [*lines[0], "--no-such-flag"]])
    result = subprocess.run(
        [python, "-c", script], input=given, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert json.loads(result.stdout.splitlines()[-1]) == [True] * len(lines) + [False], result.stderr[-2000:]
