import asyncio
import json

import pytest

from helpers import by_arm, run
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.archive import RECOVERY, Archive
from prefixbench.core.messages import function_tool, text_of, tool_call, tool_result, user
from prefixbench.core.writer import Writer
from prefixbench.strategies.reducers import classify, reduced
from prefixbench.workloads import Tasks
from prefixbench.workloads.tool_output import CATEGORIES, TOOLS


def prepare(strategy, messages, host=None, tools=TOOLS):
    return asyncio.run(strategy.prepare(Request(messages, tools), host or Host()))


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("text", "one", "other"),
    [
        ("Current time: {}\nBe brief.", "Monday 9:05", "Tuesday 10:41"),
        ("Today's date is {}. Be brief.", "2026-03-01", "2026-03-02"),
        ("Runtime: agent_id={} | os=linux", "main", "other-7"),
        ("x-billing: cch={}; Be brief.", "a1b2c", "00ff0"),
        ('{{"message_id": "{}"}}', "77", "78"),
        ("Working directory: {0}\nRead {0}/README first.", "/srv/a", "/home/b/c"),
        ("Built {} for you", "2026-03-01T10:00:00Z", "2026-03-01T10:00:09.5+01:00"),
        ("Trace {} ends", "123e4567-e89b-12d3-a456-426614174000", "00000000-0000-4000-8000-00000000000a"),
    ],
)
def test_volatile_values_move_behind_text_that_stays_the_same(text, one, other):
    sent = [prepare(make_strategy("stabilize"), [system(text.format(v)), user("Hi")]).messages for v in (one, other)]
    (stable, values), (also_stable, other_values) = (messages[0]["content"].split("\n\n") for messages in sent)
    assert stable == also_stable
    assert (values.split(" = ")[1], other_values.split(" = ")[1]) == (one, other)


def test_a_clean_prompt_stays_as_it_is():
    messages = [system("Ask for the user id first. The current time is unknown. Rule 12: be brief."), user("[bug] Hi")]
    assert prepare(make_strategy("stabilize"), messages).messages == messages


@pytest.mark.parametrize(("place", "index"), [("system_end", 0), ("first_user", 1), ("tail", 3)])
def test_where_the_values_go(place, index):
    messages = [system("Session id: s42"), user("[Mon 10:01] Hi"), tool_call("c", "grep", {}), tool_result("c", "x")]
    sent = prepare(make_strategy("stabilize", values_at=place), messages).messages
    assert ["s42" in text_of(message) for message in sent] == [n == index for n in range(4)]
    assert "10:01" not in sent[1]["content"]


def test_tools_and_schema_keys_get_one_order():
    a, b = function_tool("a", "", {"x": {}, "y": {}}, []), function_tool("b", "", {}, [])
    orders = [a, b], [b, function_tool("a", "", {"y": {}, "x": {}}, [])]
    assert len({json.dumps(prepare(make_strategy("stabilize"), [user("Hi")], tools=o).tools) for o in orders}) == 1


@pytest.mark.parametrize(
    ("category", "kind"),
    [("logs", "log"), ("web", "html"), ("data", "json"), ("search", "search"), ("review", "diff"), ("code", "code")],
)
def test_each_kind_of_output_is_recognised_and_shrinks(category, kind):
    text = CATEGORIES[category].output(Writer(1), 6000, 0.9, "detail")
    assert classify(text) == kind
    assert len(reduced(text, 1200)) < len(text) / 2


def test_what_each_reducer_keeps():
    log = ["10:00:00 INFO fine"] * 50 + ["10:00:01 ERROR disk full", "  at write()"] + ["10:00:02 INFO fine"] * 50
    assert "[44 lines cut]\n10:00:01 ERROR disk full\n  at write()\n[44 lines cut]" in reduced("\n".join(log), 100)
    html = '<html><script>x<y</script><!-- c --><a class="k" href="/a">Text</a></html>'
    assert reduced(html, 100) == '<html><a href="/a">Text</a></html>'
    assert json.loads(reduced(json.dumps(list(range(1000))), 100)) == [
        0,
        1,
        2,
        499,
        500,
        997,
        998,
        999,
        "… 992 more items",
    ]
    diff = "--- a/x\n+++ b/x\n@@ -1 +1 @@\n" + "+new\n" * 9 + "-old"
    assert "+++ b/x (+9 -1)" in reduced(diff, 10)
    assert reduced("QUJD" * 500, 100).startswith("[2000 characters of encoded data")


@pytest.mark.parametrize("unit", ["<a ", "<div><!--", "[", "a", " ", "a.b:1", "\n", "+++ a\n@@ \n", "x/", '{"a":'])
def test_odd_input_is_reduced(unit):
    assert len(reduced("<html>" * (unit[0] == "<") + unit * 100_000, 1200)) < 50_000


def reads(*texts):
    calls = (
        (tool_call(f"c{n}", "read_file", {"file_path": "a.txt"}), tool_result(f"c{n}", t)) for n, t in enumerate(texts)
    )
    return [user("Read."), *(message for pair in calls for message in pair)]


def test_a_result_is_reduced_once_and_can_be_recovered_byte_for_byte():
    text = "".join(f"line {n} é\r\n" for n in range(900))
    strategy, host = make_strategy("reduce"), Host()
    first = prepare(strategy, reads(text), host)
    assert prepare(strategy, reads(text, "more"), host).messages[:3] == first.messages
    assert first.tools[-1]["function"]["name"] == RECOVERY
    (key,) = host.archive
    assert key in first.messages[2]["content"]
    assert host.archive.recover({"key": key}) == text
    assert host.archive.recover({"key": key, "start_line": 2, "end_line": 3}) == "line 1 é\r\nline 2 é\r\n"
    assert Archive().recover({"key": "x"}).startswith("Error")


def test_without_recovery_there_is_no_tool_and_no_key():
    host = Host()
    sent = prepare(make_strategy("reduce", recovery=False), reads("some line\n" * 900), host)
    assert (sent.tools, RECOVERY in str(sent), host.archive) == (TOOLS, False, {})


def test_a_repeated_read_is_stubbed_unless_the_first_was_shortened():
    medium, long = "some line\n" * 200, "some line\n" * 900
    first, second = prepare(make_strategy("reduce"), reads(medium, medium)).messages[2::2]
    assert (first["content"], second["content"].startswith("[The same")) == (medium, True)
    assert prepare(make_strategy("reduce"), reads(long, long)).messages[4]["content"] == long


def tasks(*tags):
    messages = []
    for number, tag in enumerate(tags):
        call = tool_call("c", f"tool_{tag}", {"path": f"{tag}.py"})
        messages += [user(f"task{number} [{tag}]"), call, tool_result("c", f"secret{number} " * 40)]
        messages.append({"role": "assistant", "content": "Done."})
    return messages[:-1]


def kept(strategy, tags, host=None):
    text = str(prepare(strategy, tasks(*tags), host))
    return [number for number in range(len(tags)) if f"secret{number}" in text]


def test_eviction_waits_for_a_batch_and_keeps_the_newest_completed_task():
    strategy = make_strategy("evict")
    assert [kept(strategy, "abcdefg"[:count]) for count in (3, 4, 6, 7)] == [[0, 1, 2], [2, 3], [2, 3, 4, 5], [5, 6]]


@pytest.mark.parametrize(
    ("signal", "expected"),
    [("none", [5]), ("recent_turns", [3, 4, 5]), *((s, [0, 3, 4, 5]) for s in ("files", "tools", "category"))],
)
def test_retention_signals(signal, expected):
    assert kept(make_strategy("evict", signal=signal), "abcdea") == expected


def test_the_estimators_updates_are_checked_one_by_one():
    def update(task, state, **fields):
        return {"task": task, "state": state, "turns": [int(task)], "evidence": ["done"], **fields}

    replies = iter(
        [
            [update("0", "completed"), update("1", "evictable"), update("2", "completed", evidence=[]), "junk"],
            [update("0", "evictable"), update("9", "completed")],
        ]
    )

    async def ask(request, kind):
        assert (kind, request.json_reply) == ("estimator", True)
        return Reply({"role": "assistant", "content": json.dumps({"updates": next(replies)})}, "stop")

    notes = []
    strategy, host = (
        make_strategy("evict", estimator="model"),
        Host(ask=ask, note=lambda *event: notes.append(event[:3])),
    )
    assert kept(strategy, "abcd", host) == [0, 1, 2, 3]
    assert kept(strategy, "abcdefg", host) == [1, 2, 3, 4, 5, 6]
    assert notes == [("eviction", "model", "3 of 4 updates rejected"), ("eviction", "model", "1 of 2 updates rejected")]


def test_keep_last_n_starts_at_its_threshold_and_counts_in_the_system_prompt():
    messages = [system("S"), *reads(*"abcdefgh")]
    assert prepare(make_strategy("keep_last_n"), messages).messages == messages
    sent = prepare(make_strategy("keep_last_n", turns=2), messages, Host(500)).messages
    assert sent == [system("S\n\n6 earlier turns are no longer shown."), messages[1], *messages[-4:]]


def test_sweeping_the_host_or_the_needs_leaves_the_tool_results_alone():
    def results(**settings):
        return [turn.inputs for conversation in Tasks(**settings).build() for turn in conversation.turns]

    assert results() == results(host="per_request", need_rate=1)
    assert len(Tasks(stream="isolated", tasks=4).build()) == 12


def test_a_lost_detail_is_paid_for(tmp_path):
    reduce = {"trigger_chars": 300, "target_chars": 200}
    strategies = ["correct", {"reduce": {"label": "recover", **reduce}}, {"sliding_window": {"label": "window"}}]
    strategies.append({"evict": {"label": "model", "estimator": "model"}})
    workload = {"kind": "tasks", "need_rate": 1, "tasks": 5}
    config = {
        "server": {"model": "weightless"},
        "workload": workload,
        "strategies": strategies,
        "summaries": "scripted",
    }
    result = run(tmp_path, config)
    rows = by_arm(result)
    assert (rows.recoveries["correct"], rows.rereads["correct"], rows.facts_in_prompt_pct["correct"]) == (0, 0, 100)
    assert min(rows.recoveries["recover"], rows.rereads["window"], rows.estimator_requests["model"]) > 0
    assert rows.facts_in_prompt_pct["recover"] + rows.facts_in_archive_pct["recover"] == pytest.approx(100)
    assert (rows.requests - rows.turns).equals(rows.recoveries + rows.rereads + rows.estimator_requests)
    assert "needed details" in rows.scripted["window"]
    own = result.requests[result.requests.arm == "model"]
    paid_s = own.ttft_s[own.kind == "turn"].sum() + own.total_s[own.kind != "turn"].sum()
    assert rows.wait_s["model"] == pytest.approx(paid_s / 3 + rows.compute_s["model"])
