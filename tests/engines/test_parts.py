"""The parts of each engine, and what the launch of a hybrid model needs."""

import subprocess
import sys

import pytest

from prefixbench import UserError
from prefixbench.config.server import ServerConfig
from prefixbench.core.engine_names import ENGINE_NAMES
from prefixbench.engines.facts import facts_of
from prefixbench.engines.parts import launcher_of
from prefixbench.engines.setup import Setup
from prefixbench.engines.user_flags import UserFlags


def test_each_listed_engine_has_its_facts():
    assert tuple(facts_of(name).name for name in ENGINE_NAMES) == ENGINE_NAMES


def test_the_simulator_loads_no_live_server_and_only_its_own_engine():
    script = """
import sys
from prefixbench.config.server import ServerConfig
from prefixbench.runner.simulated import Simulated
from prefixbench.simulator.prompts import SharedPrompts
Simulated(ServerConfig(model="weightless"), None, SharedPrompts())
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    ours = [name for name in loaded if name.startswith("prefixbench.")]
    assert "prefixbench.engines.llamacpp.modelling" in ours
    unwanted = ("servers", "launching", "speaking", "install", "client", "vllm", "sglang")
    assert not [name for name in ours if set(name.split(".")) & set(unwanted)]


def test_vllm_gets_what_a_recurrent_model_needs_on_a_cpu():
    config = ServerConfig(engine="vllm", model="weightless-recurrent", context=2048, cache_tokens=6400)
    given = UserFlags(launcher_of(Setup(config, "cpu")).arguments(8000))
    assert (given.value("--dtype"), given.value("--block-size")) == ("bfloat16", "128")
    # Ten enlarged blocks of 640 tokens, three for states, and the one that vLLM keeps.
    assert given.value("--num-gpu-blocks-override") == "14"


def test_sglang_refuses_a_recurrent_model_on_a_cpu():
    with pytest.raises(UserError, match="no CPU kernels"):
        launcher_of(Setup(ServerConfig(engine="sglang", model="weightless-recurrent"), "cpu")).check()
