"""The cache models' steps, and the rules that no server at hand can confirm."""

import random

import pytest

from prefixbench import UserError
from prefixbench.caches import Blocks, Radix, Slots, rules
from prefixbench.caches.window_buffer import WindowBuffer
from prefixbench.core.prefix import as_tokens
from prefixbench.engines.llamacpp.modelling import llamacpp_cache
from prefixbench.engines.sglang.modelling import sglang_cache
from prefixbench.engines.user_flags import UserFlags
from prefixbench.engines.vllm.modelling import vllm_cache
from prefixbench.models.shape import ModelShape
from token_traffic import WORD, traffic

PLAIN = ModelShape(1, 128)
WINDOW = ModelShape(1, 128, window_layers=1, window_values_per_token=128, window_tokens=256)
RECURRENT = ModelShape(1, 256, recurrent_layers=1, layer_state_bytes=268_288)
TEXT = as_tokens(range(1000, 20_000))


def flags(*args):
    return UserFlags(args)


def vllm(shape, *args, version="0.32.0", capacity=None):
    return vllm_cache(shape, flags("--block-size", "128", *args), version, True, capacity)


def sglang(shape, *args, capacity=None):
    return sglang_cache(shape, flags(*args), True, capacity)


def llamacpp(shape, *args, version="b9222", capacity=None):
    return llamacpp_cache(shape, flags(*args), version, slots=3, host_cache_mib=1, user_mark="u")


def hits(modelled, *prompts, output="o"):
    return [modelled.cache.serve(prompt, output).cached_tokens for prompt in prompts]


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (vllm, WINDOW, [2944, 2944, 0, 1408]),
        (vllm, RECURRENT, [2560, 2560, 0, 1280]),
        (sglang, WINDOW, [2999, 3000, 0, 1500]),
        (llamacpp, RECURRENT, [2996, 2996, 0, 0]),
        (llamacpp, WINDOW, [2999, 3000, 0, 1500]),
    ],
)
def test_a_repeat_an_append_and_two_forks_get_the_counts_seen_on_servers(build, shape, expected):
    forks = [TEXT[:1500] + letter * 600 for letter in "ab"]
    assert hits(build(shape), TEXT[:3000], TEXT[:3000], TEXT[:3500], *forks)[1:] == expected


@pytest.mark.parametrize("build", [vllm, sglang, llamacpp])
def test_a_match_shows_where_the_last_state_lay(build):
    modelled = build(RECURRENT)
    hits(modelled, TEXT[:1300], TEXT[:4000])
    match = modelled.cache.match(TEXT[:2560] + "x")
    assert match.common_tokens == 2560
    assert 1280 <= match.state_tokens == match.cached_tokens < 1300
    assert modelled.cache.match(TEXT[:700] + "x").state_tokens is None


@pytest.mark.parametrize("cache", [Blocks(10, 1000), Radix(1, 1000), Slots(1, 0)], ids=lambda each: type(each).__name__)
def test_a_running_request_keeps_its_memory_until_it_is_released(cache):
    first = cache.match(TEXT[:600])
    assert cache.hold(first, 600)
    cache.insert(first, first.prompt, finished=False)
    assert not cache.hold(cache.match("x" * 600), 600)
    assert cache.hold(first, 700)
    assert cache.match(TEXT[:601]).cached_tokens == 600
    cache.release(first)
    cache.serve("x" * 1000, "")
    assert cache.match(TEXT[:601]).cached_tokens == 0


@pytest.mark.parametrize("build", [vllm, sglang, llamacpp])
@pytest.mark.parametrize("shape", [PLAIN, WINDOW, RECURRENT])
def test_overlapping_requests_hit_only_what_was_computed_and_give_all_memory_back(build, shape):
    cache, rng, running, computed = build(shape, capacity=12_800).cache, random.Random(0), [], []
    for call in traffic(3, 120):
        match = cache.match(as_tokens(call.prompt))
        assert match.cached_tokens <= match.common_tokens < len(call.prompt)
        assert not match.common_tokens or any(each.startswith(match.prompt[: match.common_tokens]) for each in computed)
        tokens = match.prompt + chr(WORD) * call.output_tokens
        if cache.hold(match, len(tokens)):
            cache.insert(match, tokens[: (match.cached_tokens + len(match.prompt) + 1) // 2], finished=False)
            running.append((match, tokens))
            computed.append(tokens)
        while running and rng.random() < 0.5:
            match, tokens = running.pop(rng.randrange(len(running)))
            if rng.random() < 0.8:  # else it is preempted
                cache.insert(match, match.prompt, finished=False)
                cache.insert(match, tokens, finished=True)
            cache.release(match)
    for match, _ in running:
        cache.release(match)
    assert cache.hold(cache.match("a"), 1)
    assert cache.hold(cache.match("b"), 12_799 if build is sglang else 7000)


def test_a_request_that_may_not_reuse_gets_nothing():
    for build in (vllm, sglang, llamacpp):
        cache = build(WINDOW).cache
        assert [cache.serve(TEXT[:900], "", reuse=reuse).cached_tokens for reuse in (True, False, False)] == [0, 0, 0]


def test_newer_vllm_saves_the_state_that_output_crossed_and_says_that_this_was_only_read():
    old, new = vllm(RECURRENT), vllm(RECURRENT, version="0.36.0")
    prompts = (TEXT[:1200], TEXT[:1200] + "o" * 200)
    assert [hits(each, *prompts, output="o" * 100)[1] for each in (old, new)] == [640, 1280]
    assert not old.notes()
    assert "never run" in new.notes()[0]


def test_current_llamacpp_saves_at_the_last_user_message():
    prompts = (TEXT[:1000] + "u" + TEXT[1000:3000], TEXT[:1000] + "ux")
    assert [hits(llamacpp(RECURRENT, version=version), *prompts)[1] for version in ("b9222", None)] == [0, 1000]


def test_sglang_keeps_a_recurrent_state_where_its_strategy_says():
    prompts = (TEXT[:1000], TEXT[:1000] + "o" * 200)
    assert hits(sglang(RECURRENT), *prompts)[1] == 960
    assert hits(sglang(RECURRENT), *prompts, output="o" * 100)[1] == 1024
    assert hits(sglang(RECURRENT, "--mamba-radix-cache-strategy", "no_buffer"), *prompts)[1] == 1001


@pytest.mark.parametrize(
    ("build", "args"), [(vllm, ["--kv-offloading-size", "1"]), (sglang, ["--enable-hierarchical-cache"])]
)
def test_an_offload_tier_gives_back_what_the_device_evicted(build, args):
    alone, tiered = build(PLAIN, capacity=1280), build(PLAIN, *args, capacity=1280)
    for each in (alone, tiered):
        hits(each, TEXT[:1024], "x" * 1200)
    match = tiered.cache.match(TEXT[:1025])
    assert (alone.cache.match(TEXT[:1025]).cached_tokens, match.cached_tokens, match.offloaded_tokens) == (
        0,
        1024,
        1024,
    )
    assert tiered.notes()


def test_versions_choose_their_rules():
    assert rules.llamacpp_rules("conda-forge llama.cpp-9222-cpu_mkl_h261e0c4_0") is rules.LLAMACPP_B9222
    assert rules.llamacpp_rules("b10488-0c1e570") is rules.LLAMACPP_CURRENT
    assert rules.llamacpp_rules("b0-unknown") is rules.llamacpp_rules("b1-f5e6915") is rules.LLAMACPP_CURRENT
    assert rules.vllm_rules("0.32.0+cpu") is rules.VLLM_0_32


def test_a_senseless_flag_is_refused():
    with pytest.raises(UserError, match="--ubatch-size"):
        llamacpp(WINDOW, "-ub", "0")


@pytest.mark.parametrize("seed", range(5))
def test_decoding_fills_a_window_buffer_as_single_steps_do(seed):
    rng, buffer, end = random.Random(seed), WindowBuffer.empty(20, 48), 0
    for _ in range(60):
        start = max(buffer.first, end - rng.randrange(15))
        middle = start + rng.randrange(40)
        buffer, end = buffer.cut(start).computed(start, middle, 16), middle + rng.randrange(70)
        slow, buffer = buffer.computed(middle, end, 1), buffer.decoded(middle, end)
        assert (buffer.cells.tolist(), buffer.head) == (slow.cells.tolist(), slow.head)
