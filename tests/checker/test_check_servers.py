"""The limit is long wherever a verdict is asserted, so that prompts have the same size on any machine."""

import json

import pytest

import prefixbench
from count_hider import counts_hidden
from helpers import launched, server_settings, simulate
from prefixbench.checker.prober import Prober
from prefixbench.report.check_tables import print_check
from prefixbench.simulator.timing import LEAST_REQUESTS

ONE_THREAD = ("--threads", "1")


def checked(tmp_path, engine="llamacpp", **settings):
    if engine == "llamacpp":
        settings = {"args": ONE_THREAD, "context": 4096, **settings}
    with launched(tmp_path / "log", **server_settings(engine, **settings)) as (server, _):
        return prefixbench.check(server.url, seconds=600)


def lost(result):
    return [case.name for case in result.cases if case.ok is False]


def test_a_sound_server_passes_every_case(tmp_path, cli):
    with launched(tmp_path / "log", model="weightless", args=ONE_THREAD, context=4096) as (server, _):
        done = cli("check", "--url", server.url, "--seconds", 600, "--format", "json", "--out", "check.json")
    result = json.loads(done.stdout)
    assert result == json.loads((tmp_path / "check.json").read_text())
    assert (done.returncode, result["ok"], result["caching"], result["evidence"]) == (0, True, True, "counts")
    assert (result["block_tokens"], result["context_tokens"]) == (1, 4096)
    assert (result["rolls_back"], result["cuts_prompts"]) == (True, False)
    assert [case["ok"] for case in result["cases"]] == [True] * 10
    assert (result["prefixbench_check"], result["engine"]) == (1, "llamacpp")
    timings = result["timings"]
    assert set(timings[0]) == {"prompt_tokens", "cached_tokens", "output_tokens", "ttft_s", "total_s"}
    assert any(each["cached_tokens"] > 1000 and each["output_tokens"] == 16 for each in timings)
    config = {"server": {"model": "weightless"}, "workload": {"conversations": 1, "turns": 2}}
    assert (simulate(tmp_path / "simulated", config, fit=tmp_path / "check.json").requests.ttft_s > 0).all()


def test_caching_off(tmp_path, capsys):
    result = checked(tmp_path, caching=False)
    assert (result.ok, result.caching, result.evidence) == (False, False, "counts")
    assert len(result.timings) >= LEAST_REQUESTS
    print_check(result)
    assert "Caching does not work." in capsys.readouterr().out


def test_one_slot_and_no_host_cache(tmp_path):
    result = checked(tmp_path, slots=1, host_cache_mib=0)
    assert result.caching and lost(result) == ["side_call", "two_conversations"]
    assert all("--cache-ram" in case.fix for case in result.cases if case.ok is False)


@pytest.mark.parametrize(
    "model", ["weightless-window", pytest.param("weightless-recurrent", marks=pytest.mark.engines)]
)
def test_a_hybrid_model_loses_a_fork(tmp_path, model):
    result = checked(tmp_path, model=model)
    assert result.caching and lost(result) == ["fork"] and result.rolls_back is False


def test_a_template_is_blamed_and_cured_on_the_server(tmp_path):
    from prefixbench.models import OUR_TEMPLATE

    is_kept = "(preserve_thinking or 'user' not in messages[loop.index:] | map(attribute='role') | list)"
    template = OUR_TEMPLATE.read_text().replace(
        "if message.reasoning_content", f"if message.reasoning_content and {is_kept}"
    )
    (tmp_path / "t.jinja").write_text(template)
    result = checked(tmp_path, chat_template=str(tmp_path / "t.jinja"))
    assert [(case.name, case.option) for case in result.cases if case.ok is False] == [
        ("turn_after_reasoning", {"preserve_thinking": True})
    ]


def test_a_server_that_cuts_prompts_is_found_and_nothing_is_flushed(fake):
    server = fake(cut_to=4096)
    result = prefixbench.check(server.url, seconds=600)
    assert (result.caching, result.block_tokens, result.cuts_prompts, result.context_tokens) == (True, 16, True, 4096)
    assert lost(result) == ["long_prompt"]
    assert {path for path in server.paths if not path.startswith("/api/")} <= {
        "/",
        "/v1/models",
        "/v1/messages",
        "/v1/responses",
    }


def test_a_cut_that_could_not_be_tried_is_no_all_clear(fake):
    listing = json.dumps({"data": [{"id": "fake", "max_model_len": 4096}]}).encode()

    def fail_when_long(body, _):
        return (500, [b"{}"]) if len(body["messages"]) == 2 and len(json.dumps(body)) > 9000 else None

    result = prefixbench.check(fake(pages={"/v1/models": listing}, script=fail_when_long).url, seconds=600)
    assert (result.caching, result.cuts_prompts, result.ok) == (True, None, None)
    assert (result.cases[-1].name, result.cases[-1].outcome) == ("long_prompt", "not_tried")


def test_a_server_without_counts_is_judged_by_time(fake):
    result = prefixbench.check(fake(counts="never").url, seconds=600)
    assert result.evidence == "timing" and result.ok is not True


def test_a_quick_server_without_counts_gets_prompts_that_can_be_timed(fake, monkeypatch):
    monkeypatch.setattr(Prober, "token_s", 1e-5)
    monkeypatch.setattr(Prober, "floor_s", 0.01)
    listing = json.dumps({"data": [{"id": "fake", "max_model_len": 32_768}]}).encode()
    result = prefixbench.check(fake(counts="never", pages={"/v1/models": listing}).url, seconds=600)
    assert sum(11_000 < timing.prompt_tokens < 13_000 for timing in result.timings) >= 3


def test_a_server_that_hangs_gets_no_verdict(fake):
    result = prefixbench.check(fake(script=lambda *_: [3600]).url, seconds=1)
    assert (result.caching, result.ok) == (None, None)


def test_a_missing_key_is_named(fake):
    with pytest.raises(prefixbench.UserError, match="PREFIXBENCH_API_KEY"):
        prefixbench.check(fake(key="secret").url)


@pytest.mark.engines
@pytest.mark.parametrize("engine", ["vllm", "sglang", "mlx"])
def test_the_other_engines(tmp_path, engine):
    result = checked(tmp_path, engine)
    assert (result.ok, result.caching, result.evidence) == (True, True, "counts")


@pytest.mark.engines
@pytest.mark.parametrize("caching", [True, False])
def test_time_alone_never_gives_the_opposite_verdict(tmp_path, caching):
    with launched(tmp_path / "log", args=ONE_THREAD, caching=caching) as (server, _), counts_hidden(server.url) as url:
        result = prefixbench.check(url)
    assert result.evidence == "timing" and result.caching in (caching, None)
