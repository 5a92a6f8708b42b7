import json
import os
from collections import OrderedDict
from random import Random

import pandas as pd
import pytest

import prefixbench
from helpers import ENGINES, by_arm, run, server_settings, simulate, write_log
from prefixbench import UserError, capacity_curve
from prefixbench.core.prefix import PrefixTree
from prefixbench.runner.experiment import load_experiment
from prefixbench.runner.measure import Mode, measure
from prefixbench.runner.prediction import load_prediction

# Any seed must do: PREFIXBENCH_SEED=N make test-engines tries another.
SEED = int(os.environ.get("PREFIXBENCH_SEED", 7))
SMALL = {"threshold": 0.25, "tail_tokens": 400}
REDUCED = {"trigger_chars": 700, "target_chars": 400}
WINDOW, RECURRENT = "weightless-window", "weightless-recurrent"
THINKING = {"kind": "tasks", "conversations": 2, "tasks": 3, "calls": 2, "reasoning_tokens": 80, "seed": SEED}
SERIAL = {
    "summaries": "scripted",
    "summary_tokens": 40,
    "cases": {
        "react": {
            "workload": {"kind": "react", "conversations": 2, "turns": 6, "seed": SEED},
            "strategies": "correct dynamic_system shuffled_tools dynamic_profile sliding_window text_format".split(),
        },
        "tasks": {
            "workload": {
                "kind": "tasks",
                "conversations": 2,
                "tasks": 5,
                "calls": 1,
                "host": "per_conversation",
                "seed": SEED,
            },
            "strategies": [
                {"tokenpilot": REDUCED},
                {"warm_compaction": SMALL},
                {"warm_bypassed": SMALL},
                {"cold_compaction": SMALL | {"tail_messages": 1}},
                {"lcm_compaction": SMALL | {"tail_messages": 1}},
            ],
        },
    },
}


def predict(folder, config, **overrides):
    """Simulates as the command does. `a__b` stands for `a.b`."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    measure(load_prediction(lambda keys: load_experiment(config, keys | overrides)), folder, Mode(simulated=True))
    return prefixbench.load(folder)


def both(tmp_path, config):
    real = run(tmp_path / "real", config)
    server = real.meta["servers"]["server-1"]
    return real, predict(tmp_path / "model", config, server__device=server["device"], server__version=server["version"])


def assert_same_counts(real, model):
    columns = ["arm", "conversation", "turn", "kind", "prompt_tokens", "cached_tokens"]
    pd.testing.assert_frame_equal(real.requests[columns], model.requests[columns])


def assert_explained(result):
    rows = by_arm(result)
    assert rows.unexplained_tokens.sum(skipna=False) < 0.01 * rows.uncached_tokens.sum()


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_every_serial_request_gets_the_servers_counts(engine, tmp_path):
    real, model = both(tmp_path, SERIAL | {"server": server_settings(engine)})
    assert_same_counts(real, model)
    assert_explained(real)
    assert model.meta["source"] == "simulated"
    assert model.requests.ttft_s.isna().all()


@pytest.mark.parametrize(
    ("engine", "model"),
    [
        ("llamacpp", WINDOW),
        ("llamacpp", RECURRENT),
        pytest.param("vllm", WINDOW, marks=pytest.mark.engines),
        pytest.param("vllm", RECURRENT, marks=pytest.mark.engines),
        pytest.param("sglang", WINDOW, marks=pytest.mark.engines),
    ],
)
def test_every_serial_request_of_a_hybrid_model_gets_the_servers_counts(engine, model, tmp_path):
    # The template changes only the case that has reasoning.
    server = server_settings(engine, model=model, chat_template="chatml-drops-reasoning", timeout_s=600)
    thinking = {"workload": THINKING, "strategies": ["correct", {"warm_compaction": SMALL}]}
    cases = SERIAL["cases"] | {"thinking": thinking}
    if engine == "llamacpp":  # its host cache costs a restart for each cold start, so only one case has it
        cases |= {name: cases[name] | {"server.host_cache_mib": 0} for name in ("react", "thinking")}
    real, predicted = both(tmp_path, SERIAL | {"server": server, "cases": cases})
    assert_same_counts(real, predicted)
    assert_explained(real)
    assert "no_checkpoint" in set(real.ledger.server_cause)
    assert not any("never run" in note for note in predicted.meta["servers"]["server-1"]["notes"])


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_totals_agree_under_eviction(engine, tmp_path):
    config = {"server": server_settings(engine, context=2048, cache_tokens=4096), "load": {"one_at_a_time": True}}
    config |= {"workload": {"conversations": 8, "turns": 7, "result_tokens": 90, "seed": SEED}}
    real, model = both(tmp_path, config | {"sweep": {"load.concurrency": [2, 5, 8]}})
    assert (by_arm(real).cache_pct - by_arm(model).cache_pct).abs().max() < 1
    assert by_arm(real).lost_tokens.iloc[-1] > 5000
    assert_explained(real)


def test_totals_agree_with_slots_and_the_host_cache(tmp_path):
    config = {"server": {"model": "weightless", "slots": 2}, "load": {"concurrency": 3, "one_at_a_time": True}}
    config |= {"workload": {"conversations": 4, "turns": 7, "result_tokens": 250, "seed": SEED}}
    real, model = both(tmp_path, config | {"sweep": {"load.pin_slots": [False, True]}})
    assert (by_arm(real).cache_pct - by_arm(model).cache_pct).abs().max() < 1


def test_times_come_only_from_a_fit_and_state_its_error(tmp_path):
    config = {"server": {"model": "weightless"}, "strategies": ["correct", "dynamic_system"], "load": {"pause_s": 3600}}
    measured = simulate(tmp_path / "a", config)
    with pytest.raises(UserError, match="not a measured run"):
        simulate(tmp_path / "b", config, fit=tmp_path / "a")

    def law(prompt, cached):
        return 0.01 + 1e-3 * (prompt - cached) + 1e-7 * (prompt**2 - cached**2)

    lines = [json.loads(line) for line in (tmp_path / "a/requests.jsonl").read_text().splitlines()]
    times = [dict.fromkeys(("ttft_s", "total_s"), law(line["prompt_tokens"], line["cached_tokens"])) for line in lines]
    write_log(tmp_path / "a/requests.jsonl", map(dict.__or__, lines, times))
    (tmp_path / "a/run.json").write_text(json.dumps(measured.meta | {"source": "measured"}))
    fitted = simulate(tmp_path / "c", config, fit=tmp_path / "a", workload__seed=2, workload__turns=15)
    requests = fitted.requests
    assert list(requests.ttft_s) == pytest.approx(list(law(requests.prompt_tokens, requests.cached_tokens)), rel=1e-3)
    assert "off by 0% at the median" in fitted.meta["servers"]["server-1"]["notes"][0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"server__engine": "mlx"}, "no cache model"), ({"summaries": "real"}, "summaries=scripted")],
)
def test_what_cannot_be_simulated_is_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        simulate(tmp_path, "compaction", server__model="weightless", **overrides)


@pytest.mark.parametrize("seed", range(10))
def test_the_index_finds_the_longest_earlier_prefix(seed):
    rng, tree, earlier = Random(seed), PrefixTree(), [""]
    for number in range(100):
        tokens = rng.choice(earlier)[: rng.randrange(60)] + "".join(rng.choices("ab\U0001f600", k=rng.randrange(20)))
        assert tree.add(tokens, number)[0] == max(len(os.path.commonprefix([tokens, old])) for old in earlier)
        earlier.append(tokens)
    assert tree.size_tokens == len({old[:end] for old in earlier for end in range(1, len(old) + 1)})


def random_trace(seed):
    rng, rows = Random(seed), []
    for _ in range(300):
        ids = rng.choice(rows)["hash_ids"][: rng.randrange(12)] if rows else []
        ids = [*ids, *(rng.randrange(60 if seed % 2 else 2**64) for _ in range(rng.randrange(not ids, 6)))]
        rows.append({"timestamp": 10 * len(rows), "input_length": 16 * len(ids) - rng.randrange(16), "hash_ids": ids})
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_the_one_pass_curve_equals_a_plain_lru_cache(tmp_path, seed):
    rows = random_trace(seed)
    for point in capacity_curve(write_log(tmp_path / "trace", rows), [1, 7, 50, 300, 10**9]):
        cache, blocks, tokens = OrderedDict(), 0, 0
        for row in rows:
            hits = next((n for n, block in enumerate(row["hash_ids"]) if block not in cache), len(row["hash_ids"]))
            blocks, tokens = blocks + hits, tokens + min(16 * hits, row["input_length"])
            for block in row["hash_ids"]:
                cache[block] = cache.pop(block, None)
            while len(cache) > point["capacity_blocks"]:
                cache.popitem(last=False)
        assert point["block_hit_rate"] == blocks / sum(len(row["hash_ids"]) for row in rows)
        assert point["token_hit_rate"] == tokens / sum(row["input_length"] for row in rows)


def test_a_replayed_trace_keeps_its_sharing(tmp_path):
    trace = write_log(tmp_path / "trace", random_trace(0)[:60])
    config = {"server": {"model": "weightless"}, "workload": {"path": str(trace), "block_tokens": 64}}
    row = by_arm(run(tmp_path / "run", config)).iloc[0]
    expected = capacity_curve(trace, [10**9])[0]["token_hit_rate"]
    assert row.reusable_tokens / row.prompt_tokens == pytest.approx(expected, abs=0.03)


def test_mooncakes_conversation_trace(samples, cli):
    trace, capacities = samples / "mooncake-trace/conversation_trace.jsonl", "1000,10000,30000,50000,100000,999999"
    rows = json.loads(cli("simulate", trace, "--capacity-blocks", capacities, "--format", "json").stdout)
    assert [round(row["block_hit_rate"], 4) for row in rows] == [0.0445, 0.2112, 0.3257, 0.3546, 0.3637, 0.3664]
    assert round(rows[-1]["token_hit_rate"], 4) == 0.3736
