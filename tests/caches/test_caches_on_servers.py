"""The cache models give a real server's cached count on every request."""

import os
from dataclasses import replace

import pytest

from helpers import launched, server_settings
from prefixbench.core.prefix import as_tokens
from prefixbench.engines.parts import modeller_of
from prefixbench.engines.setup import Setup
from token_traffic import WORD, cached_count, traffic

SEED = int(os.environ.get("PREFIXBENCH_SEED", "1"))
WINDOW, RECURRENT = "weightless-window", "weightless-recurrent"
slow = pytest.mark.engines


def compare(tmp_path, calls, **settings):
    """Sends the calls to a server and to its model, and gives the model's matches."""
    matches, counts = [], []
    with launched(tmp_path / "log", **server_settings(context=8192, **settings)) as (server, wait):
        config = server.config.model_copy(update={"version": server.resolved.version})
        modelled = modeller_of(Setup(config)).empty_cache()
        assert modelled.block_tokens == server.resolved.block_tokens
        for call in calls:
            prompt = as_tokens(call.prompt)
            matches.append(modelled.cache.match(prompt, call.slot))
            modelled.cache.serve(prompt, chr(WORD) * (call.output_tokens - 1), call.slot)
            counts.append(wait(cached_count(server, call)))
    assert [match.cached_tokens for match in matches] == counts
    assert any(counts)
    return matches


@pytest.mark.parametrize("model", [WINDOW, RECURRENT])
def test_llamacpp(tmp_path, model):
    # b9222 aborts when a recurrent model gets exactly what its slot holds, as after a one-token request.
    outputs = (1, 2, 3, 9) if model == WINDOW else (2, 3, 9)
    matches = compare(tmp_path, traffic(SEED, 45, 2400, outputs), engine="llamacpp", model=model)
    assert any(match.cached_tokens < match.common_tokens for match in matches)


@slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (WINDOW, {"slots": 3}),
        (RECURRENT, {"slots": 3}),
        (WINDOW, {"args": ["--swa-full"]}),
        (WINDOW, {"args": ["--ubatch-size", "128", "--batch-size", "512", "--ctx-checkpoints", "3"]}),
        (RECURRENT, {"args": ["--checkpoint-every-n-tokens", "256", "--batch-size", "256"]}),
        (RECURRENT, {"args": ["--ctx-checkpoints", "0"], "host_cache_mib": 0}),
        (RECURRENT, {"host_cache_mib": 8}),
    ],
    ids=str,
)
def test_llamacpp_with_flags(tmp_path, model, settings):
    calls = traffic(SEED, 150, 5000, (2, 3, 9, 40))
    compare(tmp_path, calls, engine="llamacpp", model=model, **settings)


@slow
@pytest.mark.skipif("PREFIXBENCH_LLAMA_SERVER" not in os.environ, reason="PREFIXBENCH_LLAMA_SERVER names no build")
@pytest.mark.parametrize(
    ("model", "settings", "pins"),
    [
        ("weightless", {"slots": 3}, False),
        ("weightless", {"slots": 3, "host_cache_mib": 3}, False),
        ("weightless", {"slots": 3, "host_cache_mib": 3}, True),
        ("weightless", {"slots": 1, "host_cache_mib": 2, "args": ["-sps", "0"]}, False),
        (WINDOW, {}, False),
        (WINDOW, {"slots": 3, "host_cache_mib": 8}, False),
        (RECURRENT, {}, False),
        (RECURRENT, {"slots": 3, "host_cache_mib": 12}, False),
    ],
    ids=str,
)
def test_a_current_llamacpp(tmp_path, model, settings, pins):
    calls = traffic(SEED, 100, 3000, (2, 3, 9, 40))
    if pins:
        calls = [replace(call, slot=len(call.prompt) % 3) for call in calls]
    compare(tmp_path, calls, engine="llamacpp", model=model, package=os.environ["PREFIXBENCH_LLAMA_SERVER"], **settings)


@slow
@pytest.mark.parametrize(
    ("model", "args"),
    [
        (WINDOW, []),
        (WINDOW, ["--prefix-cache-retention-interval", "1024"]),
        (RECURRENT, []),
        (RECURRENT, ["--prefix-cache-retention-interval", "None"]),
    ],
    ids=str,
)
def test_vllm(tmp_path, model, args):
    compare(tmp_path, traffic(SEED, 120, 5000, (1, 1, 2, 3, 9, 70)), engine="vllm", model=model, args=args)


@slow
@pytest.mark.parametrize("args", [[], ["--chunked-prefill-size", "1024"]], ids=str)
def test_sglang(tmp_path, args):
    calls = traffic(SEED, 120, 5000, (1, 1, 2, 3, 9, 70))
    compare(tmp_path, calls, engine="sglang", model=WINDOW, args=args)
