"""Plans against the real servers, on a CPU."""

import re

import pytest

import prefixbench
from helpers import launched, run, server_settings
from prefixbench.engines.planning import loaded_weight_bytes
from prefixbench.models import find_model
from prefixbench.models.defaults import GIB

KINDS = ("weightless", "weightless-window", "weightless-recurrent")
VERSIONS = {"llamacpp": "b9222", "vllm": None, "sglang": None}
WORKLOAD = {"turns": 4, "result_tokens": 200, "seed": 3}
LONGER = WORKLOAD | {"turns": 5, "result_tokens": 400}  # on vLLM, a block of the recurrent model has 640 tokens
engines = pytest.mark.engines


def planned(engine, model, memory_gb, agents=None, workload=WORKLOAD, load=None, **server):
    server = server_settings(engine, model=model, device="cpu", version=VERSIONS[engine], **server)
    return prefixbench.plan({"server": server, "workload": workload, "load": load}, memory_gb, agents=agents)


def small_memory_gb(engine, model, workload):
    """Gives the memory for about 4 agents."""
    if engine != "llamacpp":
        return planned(engine, model, 0.1, 4, workload).least_memory_gb
    pinned = {"load": {"pin_slots": True}, "host_cache_mib": 0, "args": ["-sps", "0.1"]}
    return planned(engine, model, 0.1, 4, workload, **pinned).least_memory_gb


def with_weights_gb(model, cache_gb):
    value_bytes = 2 if model == "weightless-recurrent" else 4
    return cache_gb + loaded_weight_bytes(find_model(model), value_bytes) / GIB


def numbers(pattern, log):
    return [float(found.replace(",", "")) for found in re.findall(pattern, log.read_text(errors="replace"))]


def cached_pct(requests):
    return 100 * (requests.cached_tokens + requests.credit_tokens.fillna(0)).sum() / requests.prompt_tokens.sum()


def assert_curve_holds(plan, requests):
    by_agents = {int(arm.split("=")[1].split("/")[0]): own for arm, own in requests.groupby("arm")}
    predicted = {point.agents: point.cached_pct for point in plan.curve if point.agents in by_agents}
    measured = {agents: round(float(cached_pct(by_agents[agents])), 2) for agents in predicted}
    later = {agents: cached_pct(by_agents[agents].query("turn > 0")) for agents in predicted}
    most_agents = max(agents for agents in later if later[agents] >= later[1] - 5)
    print(f"\nFIGURES {plan.command}\n  predicted {plan.most_agents} {predicted}\n  measured {most_agents} {measured}")
    if not plan.config["load"].get("one_at_a_time"):
        # Requests that are sent at once race each other. Past the collapse, their order decides who is evicted.
        measured = {agents: share for agents, share in measured.items() if agents <= plan.most_agents}
    assert measured == pytest.approx({agents: predicted[agents] for agents in measured}, abs=2)
    assert abs(most_agents - plan.most_agents) <= 1
    assert most_agents < max(predicted)


def test_llamacpp_collapses_where_the_plan_says(tmp_path):
    plan = planned("llamacpp", "weightless", 1, workload={"turns": 3, "result_tokens": 150}, slots=2, host_cache_mib=0)
    assert_curve_holds(plan, run(tmp_path, plan.config | {"ledger": False}).requests)


@engines
@pytest.mark.parametrize(
    ("engine", "model"), [(e, m) for e in VERSIONS for m in KINDS if (e, m) != ("sglang", "weightless-recurrent")]
)
def test_competing_agents_get_what_the_plan_says(engine, model, tmp_path):
    """Agents take turns, as they do in a plan without times. On the plain model they then all send at once."""
    workload = LONGER if engine == "llamacpp" or model == "weightless-recurrent" else WORKLOAD
    is_plain = model == "weightless"
    memory_gb = small_memory_gb(engine, model, workload)
    plans = {"turns": planned(engine, model, memory_gb, 16 if is_plain else None, workload)}
    if is_plain:
        plans["overlap"] = planned(engine, model, memory_gb, None, workload, load={"one_at_a_time": False})
    cases = {}
    for order, plan in plans.items():
        for agents in {1, *range(max(1, plan.most_agents - 1), plan.most_agents + 3), plan.compared_agents}:
            settings = {key: plan.config[key] for key in ("server", "load")}
            cases[f"{order} agents={agents}"] = settings | plan.config["cases"][f"agents={agents}"]
    requests = run(tmp_path, plans["turns"].config | {"cases": cases, "ledger": False}).requests
    for order, plan in plans.items():
        assert_curve_holds(plan, requests[requests.arm.str.startswith(order)])
    if engine == "vllm":
        assert_vllm_capacity(plans["turns"], model, tmp_path / "server-1.log")


def assert_vllm_capacity(plan, model, log):
    """Its log tells how many blocks its 2 GiB would have held, and the capacity of those that it was given."""
    whole = planned("vllm", model, with_weights_gb(model, 2), workload={"turns": 1}).config["server"]["args"]
    blocks, tokens = numbers(r"Overriding num_gpu_blocks=(\d+)", log)[0], numbers(r"KV cache size: ([\d,]+)", log)[0]
    print(f"\nFIGURES vllm {model} blocks {whole[1]} {blocks} tokens {plan.capacity_tokens} {tokens}")
    assert int(whole[1]) == pytest.approx(blocks, rel=0.05)
    assert plan.capacity_tokens == pytest.approx(tokens, rel=0.05)


@engines
@pytest.mark.parametrize("model", KINDS[:2])
def test_sglangs_capacity_fills_the_memory(model, tmp_path):
    plan = planned("sglang", model, with_weights_gb(model, 1), workload={"turns": 1})
    with launched(tmp_path / "log", **plan.config["server"]) as (server, _):
        assert server.resolved.cache_tokens == pytest.approx(plan.capacity_tokens, rel=0.05)
    sizes_gb = numbers(r"[KV] size: ([\d.]+) GB", tmp_path / "log")
    print(f"\nFIGURES sglang {model} {plan.capacity_tokens} {sizes_gb}")
    assert sum(sizes_gb) == pytest.approx(1, rel=0.05)


@engines
@pytest.mark.parametrize("model", KINDS)
def test_llamacpps_capacity_fills_the_memory(model, tmp_path):
    server = {"context": 8192, "host_cache_mib": 0, "args": ["-sps", "0.1", "-lv", "4"]}
    plan = planned("llamacpp", model, 0.25, workload={"turns": 1}, **server)
    with launched(tmp_path / "log", **plan.config["server"]) as (launch, _):
        assert launch.resolved.cache_tokens == plan.capacity_tokens
    tokens_mib = sum(numbers(r"KV buffer size = +([\d.]+) MiB", tmp_path / "log"))
    states_mib = numbers(r"RS buffer size = +([\d.]+) MiB", tmp_path / "log")  # a trial run logs them too
    cache_mib = tokens_mib + max(states_mib, default=0)
    weights_mib = find_model(model).gguf("q8_0").stat().st_size / 2**20
    print(f"\nFIGURES llamacpp {model} {plan.capacity_tokens} {cache_mib} of {256 - weights_mib}")
    assert cache_mib == pytest.approx(256 - weights_mib, rel=0.05)


@engines
@pytest.mark.parametrize("model", KINDS)
def test_llamacpps_advised_flags_are_the_best_that_were_tried(model, tmp_path):
    workload = LONGER
    memory_gb = small_memory_gb("llamacpp", model, workload)
    plan = planned("llamacpp", model, memory_gb, agents=4, workload=workload)
    fixed = {"engine": "llamacpp", "model": model}
    tried = {option.command: option for option in plan.candidates if option.command and not option.price}
    cases = {str(number): {"server": fixed | option.server} for number, option in enumerate(tried.values())}
    config = plan.config | {"cases": cases, "ledger": False}
    requests = run(tmp_path, config, load__concurrency=4, workload__conversations=8).requests
    uncached = {}
    for number, command in enumerate(tried):
        own = requests[requests.arm.str.startswith(f"{number}/")]
        if len(own):  # `run` refuses flags with which even a prompt that is sent twice misses
            uncached[command] = round(own.prompt_tokens.sum() * (1 - cached_pct(own) / 100) / 8)
    print("\nFIGURES", model, [(o.name, o.is_advised, o.uncached_tokens, uncached.get(c)) for c, o in tried.items()])
    assert uncached[plan.command] <= 1.05 * min(uncached.values())
