"""What every engine must do with a sliding-window or a recurrent model, on the real server."""

import pytest

from helpers import by_arm, run, server_settings

WINDOW, RECURRENT = "weightless-window", "weightless-recurrent"
# SGLang has no CPU kernels for recurrent layers.
SLOW_CASES = [(engine, model) for engine in ("vllm", "llama-cpp-python", "mlx") for model in (WINDOW, RECURRENT)]
CASES = [
    ("llamacpp", WINDOW),
    ("llamacpp", RECURRENT),
    *(pytest.param(*case, marks=pytest.mark.engines) for case in [*SLOW_CASES, ("sglang", WINDOW)]),
]


@pytest.mark.parametrize(("engine", "model"), CASES)
def test_a_whole_run_starts_cold_and_reuses_a_growing_history(engine, model, tmp_path):
    config = {
        "server": server_settings(engine, model=model, context=4096),
        "workload": {"conversations": 1, "turns": 4, "result_tokens": 400},
        "strategies": ["correct", "dynamic_system"],
    }
    result = run(tmp_path, config)
    rows = by_arm(result)
    assert list(rows.error.dropna()) == []
    assert "unverified" not in set(rows.cold)
    assert rows.cache_pct["correct"] > 40
    assert rows.cache_pct["dynamic_system"] < rows.cache_pct["correct"] / 2
    if engine in ("llamacpp", "vllm", "sglang"):
        assert rows.counters_agree.all()
