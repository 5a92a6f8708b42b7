"""Plans for models of real sizes, of which only a config.json and a tokenizer are at hand."""

import json
import shutil

import pytest

import prefixbench
from helpers import by_arm, simulate, system, write_log
from prefixbench import UserError
from prefixbench.config.server import ServerConfig
from prefixbench.core.messages import user
from prefixbench.engines.planning import Memory, planner_of
from prefixbench.engines.setup import Setup
from prefixbench.models import find_model, headers, prompter
from prefixbench.models.defaults import GIB
from prefixbench.planner import candidate
from prefixbench.report.plan_tables import details, headline

LLAMA = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
WORKLOAD = {"turns": 4, "result_tokens": 500, "seed": 1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Llama-3.1-8B takes 15 GiB, and 128 KiB for each token."""
    folder = tmp_path_factory.mktemp("llama")
    for file in find_model("weightless").path.glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return str(folder)


@pytest.fixture(scope="module", autouse=True)
def one_tokenizer():
    """All models here have the same one, and loading it would take a third of each plan."""
    tokenizer = prompter.load_tokenizer(find_model("weightless"), False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompter, "load_tokenizer", lambda *_: tokenizer)
        yield


def planned(model, memory_gb, engine="vllm", server=None, workload=WORKLOAD, **options):
    config = {"server": {"engine": engine, "model": model, **(server or {})}, "workload": workload}
    return prefixbench.plan(config, memory_gb, **options)


def capacity_tokens(model, memory_gb, engine, *args):
    setup = Setup(ServerConfig(engine=engine, model=model, context=32768, args=args), "cuda")
    return planner_of(setup, Memory(memory_gb * GIB, 0)).capacity_tokens


def test_capacity(llama):
    assert capacity_tokens(llama, 24, "vllm") == pytest.approx(41_408, rel=0.01)  # vLLM's own figure on an RTX 4090
    assert capacity_tokens(llama, 24, "vllm", "--kv-cache-dtype", "fp8") == pytest.approx(2 * 41_408, rel=0.01)
    # Q8_0 weights take 7.9 GiB, and a slot 4 GiB, or 2.1 with 8-bit values.
    assert capacity_tokens(llama, 24, "llamacpp") == 3 * 32768
    assert capacity_tokens(llama, 24, "llamacpp", "-ctk", "q8_0", "-ctv", "q8_0") == 6 * 32768
    by_memory = [capacity_tokens(llama, memory_gb, "sglang") for memory_gb in range(22, 150, 2)]
    assert by_memory == sorted(set(by_memory))


@pytest.mark.parametrize(("engine", "memory_gb"), [("vllm", 19.2), ("sglang", 22), ("llamacpp", 10.8)])
def test_the_words_the_tables_and_the_config_agree(llama, tmp_path, engine, memory_gb):
    server = {"args": ["--block-size", "64"]} if engine == "vllm" else {}
    plan = planned(llama, memory_gb, engine, server, host_memory_gb=0.5 if engine == "llamacpp" else 0)
    curve = {point.agents: point for point in plan.curve}
    most = plan.most_agents
    assert 2 <= most <= 8
    assert curve[most].lost_pct <= 5 < curve[most + 1].lost_pct
    assert f"hold {most} agents" in headline(plan)
    advised = [option for option in plan.candidates if option.is_advised][-1]
    assert (advised.command, advised.most_agents) == (plan.command, most)
    assert all(option.price for option in plan.candidates if (option.most_agents > most + 1))
    assert all(point.mean_ttft_s is None for point in plan.curve)
    cases = {name: plan.config["cases"][name] for name in (f"agents={most}", f"agents={most + 1}")}
    capacity = {} if engine == "llamacpp" else {"server__cache_tokens": plan.capacity_tokens}
    rows = by_arm(
        simulate(tmp_path, plan.config | {"cases": cases, "ledger": False}, server__device="cuda", **capacity)
    )
    assert list(rows.cache_pct) == pytest.approx([curve[most].cached_pct, curve[most + 1].cached_pct], abs=2)


def test_the_least_memory_holds_the_agents_and_a_little_less_does_not(llama):
    options = {"agents": 6, "host_memory_gb": 0}
    plan = planned(llama, 18.9, **options)
    assert not plan.holds_agents
    assert f"6 agents will not fit. The least memory for them is {plan.least_memory_gb} GB." in details(plan)
    assert planned(llama, plan.least_memory_gb, **options).holds_agents
    assert not planned(llama, plan.least_memory_gb - 0.3, **options).holds_agents


@pytest.mark.parametrize(("engine", "memory_gb"), [("vllm", 20.5), ("llamacpp", 13.5)])
def test_few_agents_on_a_smaller_server_stand_in_for_many(llama, monkeypatch, engine, memory_gb):
    overrides = {"load.pin_slots": engine == "llamacpp"}
    exact = planned(llama, memory_gb, engine, host_memory_gb=0, overrides=overrides)
    monkeypatch.setattr(candidate, "MOST_SIMULATED", 5)
    scaled = planned(llama, memory_gb, engine, host_memory_gb=0, overrides=overrides)
    assert exact.most_agents > 8
    assert scaled.most_agents == pytest.approx(exact.most_agents, rel=0.15)


def test_repair_is_advised_for_an_agent_with_a_clock(llama, tmp_path):
    history, lines = [], []
    for turn in range(5):
        history += [user(f"part {turn} " * 200)]
        lines.append({"messages": [system(f"It is 2026-03-01 10:0{turn}:00.\n" + "rule " * 400), *history]})
        history += [{"role": "assistant", "content": "Noted."}]
    server = {"server.engine": "vllm", "server.model": llama}
    plan = prefixbench.plan(write_log(tmp_path / "log.jsonl", lines), 19.5, server, host_memory_gb=0)
    assert (plan.strategy, plan.config["strategies"]) == ("repair", ["repair"])
    assert plan.curve[0].cached_pct > 60 > 20 > plan.start_curve[0].cached_pct


def test_the_command_writes_a_page_and_times_come_only_with_a_fit(llama, cli, tmp_path):
    timings = [{"prompt_tokens": n, "cached_tokens": 0, "ttft_s": n / 1000} for n in range(200, 3000, 200)]
    (tmp_path / "check.json").write_text(json.dumps({"prefixbench_check": 1, "model": "<b>", "timings": timings}))
    (tmp_path / "c.yaml").write_text(json.dumps({"workload": WORKLOAD}))
    options = ["--server", "vllm", "--model", llama, "--memory-gb", 19, "--host-memory-gb", 1, "--fit", "check.json"]
    plan = json.loads(cli("plan", "c.yaml", *options, "--out", "out", "--format", "json").stdout)
    assert {"capacity_tokens", "most_agents", "command", "candidates"} <= set(plan)
    assert "--kv-offloading-size 1" in plan["command"]
    alone = plan["curve"][0]
    assert alone["mean_ttft_s"] == pytest.approx(alone["uncached_tokens"] / WORKLOAD["turns"] / 1000, rel=0.02)
    assert plan["ttft_error"] < 0.01
    page = (tmp_path / "out/plan.html").read_text()
    assert "data:image/svg+xml" in page
    assert "only if &lt;b&gt; on" in page


@pytest.mark.parametrize(
    ("memory_gb", "server", "message"),
    [
        (8, {}, r"less than one context of [\d,]+, and it needs 18\.\d GB"),
        (24, {"engine": "mlx"}, "plan for llamacpp, vllm or sglang"),
        (24, {"args": ["--max-model-len", "9"]}, "remove --max-model-len"),
        (24, {"model": None}, "give --model"),
        (float("nan"), {}, "needs some memory"),
    ],
)
def test_what_cannot_be_planned_gets_one_sentence(llama, memory_gb, server, message):
    with pytest.raises(UserError, match=message):
        planned(llama, memory_gb, server=server, workload={"turns": 2})


def test_the_header_of_a_gguf_file_tells_as_much_as_the_whole(tmp_path, monkeypatch):
    whole = find_model("weightless").gguf("q8_0")
    monkeypatch.setattr(headers, "HEADER_BYTES", whole.stat().st_size // 2)
    with whole.open("rb") as source:
        headers.write_header(source, whole.stat().st_size, tmp_path / "header.gguf")
    assert find_model(str(tmp_path / "header.gguf")).shape == find_model(str(whole)).shape
