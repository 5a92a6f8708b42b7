import ipaddress
import json
from array import array

import psutil
import pytest

import prefixbench
from helpers import by_arm, run, simulate, write_log
from prefixbench import UserError
from prefixbench.core.messages import user
from prefixbench.results.lines import PassResult, Record
from prefixbench.runner.experiment import load_experiment
from prefixbench.runner.lag import LagMeter
from prefixbench.runner.measure import Mode, measure

WEIGHTLESS = {"server": {"model": "weightless"}}
TAKING_TURNS = {"workload": {"conversations": 3, "turns": 5}, "load": {"concurrency": 3, "one_at_a_time": True}}


def starts(requests):
    return list(requests.sent_s[(requests.turn == 0) & (requests.kind == "turn")])


def test_poisson_arrivals_are_the_same_in_each_arm_and_differ_between_repeats(tmp_path):
    config = WEIGHTLESS | {"workload": {"conversations": 150, "turns": 1}, "strategies": ["correct", "text_format"]}
    result = simulate(tmp_path, config, load={"arrivals": "poisson", "rate_per_s": 2}, repeats=2, ledger=False)
    times = {key: starts(own) for key, own in result.requests.groupby(["arm", "repeat"])}
    assert times["correct", 0] == pytest.approx(times["text_format", 0], abs=1e-4)
    assert times["correct", 0] != pytest.approx(times["correct", 1], abs=1)
    assert times["correct", 0][-1] == pytest.approx(75, rel=0.3)
    assert set(by_arm(result).unit) == {"repeat"}


def test_recorded_times_are_kept_and_waiting_for_a_seat_counts(tmp_path):
    calls = [("a", 100, [user("a")]), ("b", 104, [user("b")]), ("a", 120, [user("a"), user("again")])]
    log = write_log(
        tmp_path / "log", [{"session_id": name, "time": time, "messages": sent} for name, time, sent in calls]
    )
    config = WEIGHTLESS | {"workload": {"path": str(log)}, "load": {"arrivals": "recorded", "speedup": 2}}
    assert list(simulate(tmp_path / "free", config).requests.sent_s) == pytest.approx([0, 2, 10], abs=1e-3)
    queued = simulate(tmp_path / "queued", config, load__concurrency=1).requests
    assert list(queued.late_s) == pytest.approx([0, 0, 8], abs=1e-3)
    with pytest.raises(UserError, match="no recorded time"):
        simulate(tmp_path / "none", WEIGHTLESS, load__arrivals="recorded")


def test_side_traffic_evicts_but_is_not_counted(tmp_path):
    config = {"server": {"engine": "sglang", "model": "weightless", "cache_tokens": 2048}, "load": {"pause_s": 10}}
    result = simulate(tmp_path, config, sweep={"load.side_per_s": [0, 1]})
    quiet, busy = (row for _, row in by_arm(result).iterrows())
    assert (result.requests.kind == "side").sum() > 100
    assert busy.prompt_tokens == quiet.prompt_tokens
    assert busy.lost_tokens > 0 == quiet.lost_tokens


def test_an_open_load_on_a_real_server_gives_percentiles_and_throughput(tmp_path):
    load = {"arrivals": "poisson", "rate_per_s": 20, "side_per_s": 10, "side_tokens": 50, "ttft_target_s": 600}
    result = run(tmp_path, WEIGHTLESS | {"workload": {"conversations": 4, "turns": 3}, "load": load})
    row = by_arm(result).iloc[0]
    assert (row.status, row.turns, row.within_target_pct, row.counters_agree) == ("ok", 12, 100, True)
    assert 0 < row.ttft_p50_s <= row.ttft_p90_s <= row.ttft_p99_s
    assert row.turns_per_s == pytest.approx(12 / result.passes.duration_s[0])
    assert row.output_tokens > 100


@pytest.mark.parametrize(("lag_s", "ttft_s", "bound"), [(0.2, 0.1, True), (0.2, 5, False), (0.004, 0.001, False)])
def test_an_arm_is_marked_when_the_client_was_the_bottleneck(lag_s, ttft_s, bound):
    meter, result = LagMeter(), PassResult(arm="a")
    meter._lags_s.extend([0.0] * 90 + [lag_s] * 10)
    meter.judge(result, array("f", [ttft_s]))
    assert (result.client_bound, bool(result.warnings)) == (bound, bound)


def test_a_sweep_goes_on_past_a_server_that_cannot_start(tmp_path):
    result = run(tmp_path, WEIGHTLESS, sweep={"server.args": [["--no-such-flag"], []]})
    assert list(by_arm(result).status) == ["failed", "ok"]


def test_a_list_of_urls_is_dispatched_to_and_each_starts_cold(tmp_path, fake):
    servers = [fake(), fake()]
    config = TAKING_TURNS | {"server": {"url": [server.url for server in servers]}}
    sticky, rotating = by_arm(run(tmp_path, config, sweep={"server.routing": ["sticky", "round_robin"]})).itertuples()
    assert (sticky.replica_affinity_pct, rotating.replica_affinity_pct) == (100, 0)
    assert sticky.busiest_replica_pct == pytest.approx(200 / 3)
    assert sticky.cached_tokens > rotating.cached_tokens
    assert all(len({body.get("cache_salt") for body in server.bodies}) > 3 for server in servers)


@pytest.mark.parametrize("router", ["vllm-router", pytest.param("sglang-router", marks=pytest.mark.engines)])
def test_routing_over_two_real_replicas(tmp_path, router):
    listeners = []

    def watch(line):
        if isinstance(line, Record) and line.number == 0:
            sockets = (each for child in psutil.Process().children(recursive=True) for each in child.net_connections())
            listeners.append({each.laddr for each in sockets if each.status == psutil.CONN_LISTEN})

    server = {"model": "weightless", "replicas": 2, "router": router, "host_cache_mib": 0}
    config = TAKING_TURNS | {"server": server, "sweep": {"server.routing": ["round_robin", "sticky", "cache_aware"]}}
    measure(load_experiment(config, {"load.pin_slots": router == "vllm-router"}), tmp_path, Mode(watch=watch))
    result = prefixbench.load(tmp_path)
    rows = by_arm(result)
    assert list(rows.replica_affinity_pct[:2]) == [0, 100]
    assert rows.counters_agree.all()
    assert "routed" in set(result.ledger.server_cause[result.ledger.arm == rows.index[0]])
    assert len(json.loads((tmp_path / "run.json").read_text())["servers"]) == 1
    assert all(len(ports) >= 4 and all(ipaddress.ip_address(p.ip).is_loopback for p in ports) for ports in listeners)
