"""The fit of a step's time: to times that follow a known law, and to published ones."""

import json
from dataclasses import replace
from random import Random
from statistics import fmean

import msgspec
import pytest

from prefixbench import UserError
from prefixbench.checker.result import ServerCheck, Timing
from prefixbench.engines.scheduling import Batching
from prefixbench.simulator.costs import Costs
from prefixbench.simulator.measurements import Measurements, Timed
from prefixbench.simulator.replay import replayed_work
from prefixbench.simulator.timing import fit
from published_timings import gpu_run, held_out_length_errors, later_ttft_error, serial_series


def check_file(path, requests):
    timings = []
    for number in range(requests):
        prompt_tokens, cached_tokens = 500 * (number + 1), 400 * number * (number % 2)
        ttft_s = 0.02 + 1e-3 * (prompt_tokens - cached_tokens)
        timings.append(Timing(prompt_tokens, cached_tokens, 11, ttft_s, ttft_s + 10 * 0.03))
    path.write_text(json.dumps(ServerCheck("llamacpp", "m", timings=timings).as_json()), encoding="utf-8-sig")
    return path


def test_the_file_of_check_gives_the_costs(tmp_path):
    timing = fit(check_file(tmp_path / "check.json", 16))
    assert timing.costs.token_s == pytest.approx(1e-3, rel=0.03)
    assert timing.costs.step_s + timing.costs.token_s == pytest.approx(0.03, rel=0.03)
    assert timing.median_error < 0.02
    assert "the error under load is not known" in timing.note


def test_what_is_too_little_or_no_check_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"needs 12 timed requests.* has 5"):
        fit(check_file(tmp_path / "check.json", 5))
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(UserError, match="not a file that check wrote"):
        fit(tmp_path / "other.json")


def test_a_queue_is_predicted_from_its_start():
    rng, costs, batching = Random(1), Costs(step_s=0.02, token_s=2e-4), Batching(512, 64)
    requests = [Timed(rng.randrange(200, 900), 0, rng.randrange(20, 80), sent_s=n / 10) for n in range(60)]
    prefills, decodings = replayed_work(requests, batching, 4000, costs)
    for number, (prefill, decoding) in enumerate(zip(prefills, decodings, strict=True)):
        ttft_s, decoding_s = (costs.step_s * work[0] + costs.token_s * work[1] for work in (prefill, decoding))
        requests[number] = msgspec.structs.replace(requests[number], ttft_s=ttft_s, total_s=ttft_s + decoding_s)
    run = Measurements("vllm", "m", batching, [], [requests], 4000)
    assert requests[-1].ttft_s > 20 * requests[0].ttft_s
    assert abs(later_ttft_error(run)) < 0.05
    assert later_ttft_error(replace(run, capacity_tokens=None)) < -0.2  # the queue comes from memory


@pytest.mark.parametrize("name", ["RTX4090-Llama-3.1-8B", "RTXPRO6000-Qwen3-32B"])
def test_the_first_third_of_a_gpu_run_predicts_the_rest(samples, name):
    assert abs(later_ttft_error(gpu_run(samples / "timings/llmservingsim" / name))) < 0.08


def test_serial_times_hold_on_lengths_that_were_left_out(samples):
    errors = held_out_length_errors(serial_series(samples / "timings/stillwarm/blockA2_supervised.csv"))
    assert fmean(map(abs, errors.values())) < 0.1
    assert max(map(abs, errors.values())) < 0.13  # the five cold runs at 32K took from 139 to 170 s
