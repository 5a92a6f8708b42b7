"""The adapters of the engines that `make test` does not start, on what those engines really sent."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from capture import REQUEST
from helpers import assistant, launched
from prefixbench.engines import metrics
from prefixbench.engines.facts import facts_of
from prefixbench.engines.llama_cpp_python.speaking import read_log
from prefixbench.engines.origin import Attached
from prefixbench.engines.parts import speaker_of


def replayed(engine, fake, tmp_path):
    captured = json.loads((Path(__file__).parents[1] / "support" / "captured" / f"{engine}.json").read_text())
    pages = {path: json.dumps(page).encode() for path, page in captured.get("pages", {}).items()}
    pages["/metrics"] = captured["after"].encode()
    stand_in = fake(pages=pages, script=lambda _, number: [captured["streams"][number - 1].encode()])
    with launched(tmp_path / "log", url=stand_in.url, engine="mlx" if engine == "mlx" else "openai") as (server, wait):
        return captured, server, [wait(server.send(REQUEST)) for _ in range(2)]


@pytest.mark.parametrize(("engine", "block_tokens"), [("vllm", 128), ("sglang", 1), ("mlx", 1)])
def test_streams_and_counters(engine, block_tokens, fake, tmp_path):
    captured, server, (cold, warm) = replayed(engine, fake, tmp_path)
    assert (server.facts.name, server.resolved.block_tokens) == (engine, block_tokens)
    assert [(reply.error, reply.output_tokens) for reply in (cold, warm)] == [(None, 3)] * 2
    assert cold.cached_tokens < 5
    assert warm.cached_tokens == cold.prompt_tokens // block_tokens * block_tokens
    assert (warm.prefill_s is not None) == (engine == "vllm")
    before, after = (metrics.read_counters(metrics.parse(captured[when]), server.facts) for when in ("before", "after"))
    for name in {"prompt_tokens", "cached_tokens"} & set(server.facts.counters):
        assert after[name] - (before[name] or 0) == getattr(cold, name) + getattr(warm, name)


def test_llama_cpp_python_has_counts_only_in_its_log(fake, tmp_path):
    captured, server, (cold, warm) = replayed("llama-cpp-python", fake, tmp_path)
    assert (server.facts.name, warm.error, warm.cached_tokens) == ("llama-cpp-python", None, None)
    for reply, log in zip((cold, warm), captured["logs"], strict=True):
        read_log(log, reply, 3, None)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, cold.prompt_tokens)
    assert warm.prompt_tokens > cold.prompt_tokens > 250


@pytest.mark.parametrize(("label", "capacity_tokens"), [("6400", 6336), ("1500", 1500), ("None", 6336)])
def test_vllms_capacity_allows_for_a_hybrid_models_groups_of_layers(label, capacity_tokens, fake, tmp_path):
    metric = f'vllm:cache_config_info{{block_size="64",num_gpu_blocks="100",kv_cache_size_tokens="{label}"}} 1.0\n'
    pages = {"/metrics": metric.encode(), "/v1/models": b'{"data": [{"id": "m", "owned_by": "vllm"}]}'}
    with launched(tmp_path / "log", url=fake(pages=pages).url) as (server, _):
        assert server.resolved.cache_tokens == capacity_tokens


@pytest.mark.parametrize(("window_pool", "output_tokens"), [(None, 1), (4096, 2)])
def test_sglang_decodes_a_token_unless_the_model_is_plain(window_pool, output_tokens, fake, tmp_path):
    info = {"uses_mamba_radix_cache": False, "internal_states": [{"memory_usage": {"token_capacity_swa": window_pool}}]}
    pages = {"/server_info": info, "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}}
    stand_in = fake(pages={path: json.dumps(page).encode() for path, page in pages.items()})
    with launched(tmp_path / "log", url=stand_in.url) as (server, _):
        assert server.body(REQUEST.generating(1))["max_tokens"] == output_tokens


def test_vllm_is_asked_to_tokenise_reasoning_under_the_name_that_it_reads():
    asked = []

    async def answer(_, body):
        asked.extend(body["messages"])
        return {"tokens": [1]}

    speaker = speaker_of(Attached(facts_of("vllm"), "m"))
    body = {"messages": [assistant("Yes.", reasoning_content="Hm."), assistant("No.")]}
    asyncio.run(speaker.token_ids(SimpleNamespace(json=answer), body))
    assert [message.get("reasoning") for message in asked] == ["Hm.", None]
