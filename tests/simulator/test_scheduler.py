"""Batching, queueing, preemption and routing, on a clock that counts steps."""

import asyncio
from random import Random

import pytest

from prefixbench.caches import Blocks, Radix, Slots
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.engines.scheduling import Batching, batching_of
from prefixbench.engines.user_flags import UserFlags
from prefixbench.simulator.costs import Costs
from prefixbench.simulator.replica import Replica
from prefixbench.simulator.routing import Router
from prefixbench.simulator.scheduler import Job, Scheduler

ROOMY = 100_000


def job(letter, prompt_tokens, output_tokens):
    return Job(letter * prompt_tokens, "o" * (output_tokens - 1))


def served(cache, batching, *arrivals):
    """Takes pairs of a time and a job. Gives the times of each first and last token, where a step takes 1 s."""

    async def send(replica, due_s, each):
        await asyncio.sleep(due_s)
        await replica.serve(each)

    async def send_all():
        replica = Replica(Scheduler(cache, batching), Costs(step_s=1))
        await asyncio.gather(*(send(replica, *arrival) for arrival in arrivals))

    run_loop(send_all(), VirtualLoop)
    return [(round(each.first_token_at_s), round(each.ended_at_s)) for _, each in arrivals]


def test_a_long_prompt_is_computed_in_chunks_beside_decoding():
    arrivals = (0, job("a", 10, 20)), (4.5, job("b", 300, 1))
    # Each step has 99 tokens left beside the one that is decoded.
    assert served(Blocks(10, ROOMY), Batching(100, 8), *arrivals) == [(1, 20), (9, 9)]


def test_sglang_stops_decoding_for_a_prompt():
    batching = batching_of("sglang", UserFlags(["--chunked-prefill-size", "100"]), True, None)
    assert served(Radix(1, ROOMY), batching, (0, job("a", 10, 20)), (4.5, job("b", 300, 1))) == [(1, 23), (8, 8)]


@pytest.mark.parametrize(
    ("cache", "batching"),
    [
        (Blocks(10, ROOMY), batching_of("vllm", UserFlags(["--max-num-seqs", "1"]), True, None)),
        (Radix(1, ROOMY), batching_of("sglang", UserFlags(["--max-running-requests", "1"]), True, None)),
        (Slots(1, 0), batching_of("llamacpp", UserFlags([]), True, 1)),
        (Blocks(10, 150), Batching(most_running=8)),
        (Radix(1, 150), Batching(most_running=8)),
    ],
)
def test_a_request_waits_for_a_place_or_for_memory(cache, batching):
    assert served(cache, batching, (0, job("a", 100, 10)), (0.5, job("b", 100, 10))) == [(1, 10), (11, 20)]


def test_the_latest_request_is_preempted_and_keeps_its_first_token():
    first, second = job("a", 50, 100), job("b", 50, 100)
    times_s = served(Blocks(10, 200), Batching(most_running=8), (0, first), (0.5, second))
    assert (first.preemptions, second.preemptions, second.cached_tokens) == (0, 1, 0)
    assert times_s[0] == (1, 100)
    assert times_s[1][0] == 2
    assert times_s[1][1] == pytest.approx(150, abs=8)  # about 50 tokens each fit, and the rest come after the first


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
def test_every_request_ends_whole_under_pressure(engine, seed):
    rng = Random(seed)
    cache = {"vllm": Blocks(16, 800), "sglang": Radix(1, 800), "llamacpp": Slots(3, 500)}[engine]
    jobs = [job(rng.choice("abc"), rng.randrange(1, 500), rng.randrange(1, 250)) for _ in range(30)]
    served(cache, batching_of(engine, UserFlags([]), True, 3), *((rng.uniform(0, 300), each) for each in jobs))
    for each in jobs:
        assert each.made_tokens == len(each.output) + 1
        assert each.cached_tokens < len(each.prompt)
        assert each.ended_at_s - each.first_token_at_s >= len(each.output) - 1e-6
    assert cache.hold(cache.match("z" * 700), 700)


def test_cache_aware_routing_follows_a_prefix_until_the_load_is_far_apart():
    async def choices():
        replicas = [Replica(Scheduler(Radix(1, ROOMY), Batching()), Costs()) for _ in range(2)]
        router, chosen = Router(replicas, "cache_aware"), []
        for busy, prompt in ((0, "a" * 100), (1, "a" * 31 + "b" * 69), (1, "a" * 30 + "c" * 70), (65, "a" * 31 + "bb")):
            replicas[0].in_flight = busy
            chosen.append(router.choose("any", prompt))
        return chosen

    assert run_loop(choices(), VirtualLoop) == [0, 0, 1, 1]
