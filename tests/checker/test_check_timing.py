from random import Random

import pytest

from prefixbench.checker.judging import block_tokens_of
from prefixbench.checker.result import Case, Name, Outcome, all_ok
from prefixbench.checker.timing import Scale, caching_by_time


@pytest.mark.parametrize(
    ("cold_s", "warm_s", "verdict"),
    [
        ([1, 1.1, 1], [0.1, 0.12, 0.1], True),
        ([1, 1.1, 1], [1.1, 1, 1.2], False),
        ([1, 1.1, 1], [0.1, 1, 0.1], None),
        ([1, 1.1, 1, 1, 1], [0.1, 1, 0.1, 0.1, 0.1], True),
        ([1, 1], [0.1, 0.1], None),
        ([0.06, 0.06, 0.06], [0.06, 0.06, 0.06], None),  # too little of the time is prefill
        ([1, 3, 4], [1, 2, 3], None),
    ],
)
def test_caching_by_time(cold_s, warm_s, verdict):
    assert caching_by_time(cold_s, warm_s, [0.05, 0.06]) is verdict


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("noise_s", [0.05, 0.5, 3])
def test_noise_seldom_gives_the_wrong_answer(caching, noise_s):
    rng = Random(1)

    def noisy(seconds, count):
        return [seconds + rng.expovariate(1 / noise_s) for _ in range(count)]

    verdicts = [caching_by_time(noisy(1, 3), noisy(0.1 if caching else 1.05, 3), noisy(0.05, 3)) for _ in range(1000)]
    assert verdicts.count(not caching) <= 20
    if noise_s < 0.1:
        assert verdicts.count(caching) >= 980


def test_a_time_between_a_hit_and_a_miss_is_unsure():
    scale = Scale(floor_s=0.05, token_s=0.001)
    outcomes = [scale.outcome(ttft_s, expected_tokens=2000, new_tokens=40) for ttft_s in (0.12, 0.45, 2)]
    assert outcomes == [Outcome.KEPT, Outcome.UNSURE, Outcome.LOST]


def test_the_block_size_comes_from_several_counts():
    assert block_tokens_of([0, 1280, 1920, 1920], None) == 640
    assert block_tokens_of([1280, 1280], None) is None
    assert block_tokens_of([1280, 2560], 128) == 128


def test_an_open_case_is_no_all_clear():
    kept = Case(Name.GROWING_CONVERSATION, Outcome.KEPT)
    verdicts = [all_ok([kept, Case(Name.FORK, outcome)]) for outcome in Outcome]
    assert verdicts == [True, False, True, None, None]
