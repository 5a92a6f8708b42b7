"""Each publicly reported way to lose a prefix, on inputs of our own."""

import json
import shutil

import pytest

from helpers import assistant, run, simulate, system, write_log
from prefixbench import UserError, explain
from prefixbench.core.messages import function_tool, tool_call, tool_result, user
from prefixbench.core.writer import Writer
from prefixbench.models import find_model
from prefixbench.results.ledger_lines import PARTS

RULES = Writer("rules").prose(300)
S = system(RULES)
U1, U2, U3 = (user(Writer(f"u{n}").prose(40)) for n in range(3))
A1, A2 = (assistant(Writer(f"a{n}").prose(40)) for n in range(2))
CALL, RESULT = tool_call("c1", "ls", {"dir": ".", "all": True}), tool_result("c1", Writer("r").prose(200))
LS = function_tool("ls", "List a folder.", {"dir": {"type": "string"}, "all": {"type": "boolean"}}, ["dir", "all"])
CAT = function_tool("cat", "Show a file.", {}, [])
LOOP = [S, U1, CALL, RESULT]
LONG = [S, U1, A1, U2, CALL, RESULT, A2]
GENERATION = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
MESSAGE = "<|im_start|>{{ m.role }}\n%s{{ m.content }}<|im_end|>\n"
TOOLS_FIRST = "{{ tools | tojson }}{% for m in messages %}" + MESSAGE % "" + "{% endfor %}" + GENERATION
AFTER_LAST_USER = "'user' not in messages[loop.index:] | map(attribute='role')"
THOUGHT = f"{{% if m.reasoning_content and (preserve_thinking or {AFTER_LAST_USER}) %}}"
THOUGHT += "<think>{{ m.reasoning_content }}</think>{% endif %}"
DROPS_THOUGHTS = "{% for m in messages %}" + MESSAGE % THOUGHT + "{% endfor %}" + GENERATION
LATE_TOOLS = f"{{% if m.role == 'user' and {AFTER_LAST_USER} %}}{{{{ tools | tojson }}}}{{% endif %}}"
MOVES_TOOLS = "{% for m in messages %}" + MESSAGE % LATE_TOOLS + "{% endfor %}" + GENERATION


def body(messages, tools=(LS, CAT), **fields):
    return {"messages": messages, "tools": list(tools), "max_tokens": 9, **fields}


def explained(tmp_path, bodies, template=None, model=None):
    if template:
        (tmp_path / "template.jinja").write_text(template)
    explanation = explain(write_log(tmp_path / "log.jsonl", bodies), model, template and tmp_path / "template.jinja")
    for row in explanation.requests:
        reused = row["reusable_tokens"] if row["cached_tokens"] is None else 0
        assert reused + sum(row[part] or 0 for part in PARTS) == row["prompt_tokens"]
        assert min(row[part] or 0 for part in PARTS) >= 0
    return explanation


def volatile(before, after):
    return [system(f"{before}\n{RULES}"), U1], [system(f"{after}\n{RULES}"), U1, A1, U2], "volatile_value"


def with_schema(**parameters):
    return {**LS, "function": {**LS["function"], "parameters": LS["function"]["parameters"] | parameters}}


THINKING = {**CALL, "reasoning_content": "The folder comes first."}
MESSAGE_CASES = {
    "checksum": volatile("billing: cch=aaaaa;", "billing: cch=bbbbb;"),
    "clock": volatile("It is 10:01.", "It is 10:02."),
    "date in words": volatile("Today is Friday, 31 May, 11:59 PM", "Today is Saturday, 1 June, 12:00 AM"),
    "id of letters": volatile("messageId: qwerty", "messageId: zxcvbn"),
    "counter in a user message": ([S, user("Credits: 99"), U1], [S, user("Credits: 98"), U1, A1, U2], "volatile_value"),
    "new call ids": (
        LOOP,
        [S, U1, tool_call("c2", "ls", {"dir": ".", "all": True}), {**RESULT, "tool_call_id": "c2"}, A1, U2],
        "append",
    ),
    "system edited": ([S, U1], [system(f"Be kind. {RULES}"), U1, A1, U2], "system_changed"),
    "system extended": ([S, U1], [system(f"{RULES} The user likes tea."), U1, A1, U2], "system_changed"),
    "system added": ([U1, A1, U2], [S, U1, A1, U2, A2, U3], "system_changed"),
    "window": ([*LONG, U3], [S, *LONG[3:], U3, A1, user("More")], "history_dropped"),
    "window behind the task": (LONG[:-1], [S, U1, *LONG[4:], U3], "history_dropped"),
    "window with a marker": (LONG[:-1], [S, user("[3 messages omitted]"), *LONG[4:], U3], "history_dropped"),
    "result shortened": (LOOP, [S, U1, CALL, tool_result("c1", "[cleared]"), A1, U2], "history_edited"),
    "message inserted": ([S, U1, A1, U2], [S, U3, U1, A1, U2, A2, user("More")], "history_edited"),
    "summary": (LONG[:-1], [S, user("So far: we listed things."), *LONG[4:], U3], "compaction"),
    "summary of all": (LONG[:-1], [S, user("So far: we listed things."), U3], "compaction"),
    "summary as a system message": (LONG[:-1], [S, system("So far: we listed things."), *LONG[4:], U3], "compaction"),
    "reasoning field": ([S, U1, THINKING, RESULT], [*LOOP, A1, U2], "reasoning_dropped"),
    "reasoning in text": (
        [S, U1, assistant("<think>Hm.</think>Yes."), U2],
        [S, U1, assistant("Yes."), U2, A2, U3],
        "reasoning_dropped",
    ),
    "white space": ([S, U1, assistant("Yes.\n\n"), U2], [S, U1, assistant("Yes."), U2, A2, U3], "formatting"),
    "argument order": (LOOP, [S, U1, tool_call("c1", "ls", {"all": True, "dir": "."}), RESULT, A1, U2], "formatting"),
    "result respelled": (
        [*LOOP[:3], tool_result("c1", '{"a":"\\u00e9"}')],
        [*LOOP[:3], tool_result("c1", '{"a": "é"}'), A1, U2],
        "formatting",
    ),
    "parts for text": (
        [S, U1],
        [S, {"role": "user", "content": [{"type": "text", "text": U1["content"]}]}, A1, U2],
        "append",
    ),
    "last message grows": ([S, U1], [S, user(U1["content"] + "\nAnd more.")], "append"),
    "repeat": (LOOP, LOOP, "append"),
}


@pytest.mark.parametrize("model", [None, "weightless"])
@pytest.mark.parametrize("name", MESSAGE_CASES)
def test_a_change_of_messages(tmp_path, name, model):
    before, after, cause = MESSAGE_CASES[name]
    first, second = explained(
        tmp_path, [body(each, conversation_id="c") for each in (before, after)], model=model
    ).requests
    assert (first["cause"], second["cause"]) == ("first_request", cause)
    assert (second["where"] is None) == (cause == "append")
    assert second["approximate"] == (model is None)


@pytest.mark.parametrize(
    ("tools", "cause", "where"),
    [
        ([CAT, LS], "tools_reordered", "order"),
        (
            [with_schema(properties={"all": {"type": "boolean"}, "dir": {"type": "string"}}), CAT],
            "tools_reordered",
            "keys",
        ),
        ([with_schema(required=["all", "dir"]), CAT], "tools_reordered", "in ls"),
        ([LS], "tools_changed", "removed cat"),
        ([], "tools_changed", "removed cat, ls"),
        ([LS, CAT, function_tool("rm", "", {}, [])], "tools_changed", "added rm"),
    ],
)
def test_a_change_of_tools(tmp_path, tools, cause, where):
    second = explained(tmp_path, [body([S, U1]), body([S, U1, A1, U2], tools)]).requests[1]
    assert second["cause"] == cause
    assert where in second["where"]


def test_new_tokens_are_those_of_an_append_only_agent(tmp_path):
    before, after, _ = MESSAGE_CASES["checksum"]
    clean = explained(tmp_path, [body(before), body([before[0], *after[1:]])], model="weightless")
    broken = explained(tmp_path, [body(before), body(after)], model="weightless")
    assert broken.requests[1]["new_tokens"] == clean.requests[1]["new_tokens"]
    assert clean.requests[1]["reusable_tokens"] == clean.requests[0]["prompt_tokens"]
    assert 40 <= clean.requests[1]["reply_tokens"] < clean.requests[1]["new_tokens"] - 40
    assert (clean.findings, clean.ledger[0]["reuse_pct"]) == ([], 100)
    (finding,) = broken.findings
    assert ("aaaaa" in finding["before"], "bbbbb" in finding["after"], "ATTRIBUTION" in finding["fix"]) == (True,) * 3


@pytest.mark.parametrize(("template", "cause"), [(None, "volatile_value"), (TOOLS_FIRST, "tools_reordered")])
def test_the_earliest_difference_in_the_rendered_prompt_decides(tmp_path, template, cause):
    before, after, _ = MESSAGE_CASES["clock"]
    assert explained(tmp_path, [body(before), body(after, [CAT, LS])], template).requests[1]["cause"] == cause


@pytest.mark.parametrize("sent_back", [THINKING, CALL])
def test_a_template_that_drops_reasoning_is_blamed_whatever_the_client_does(tmp_path, sent_back):
    bodies = [body([S, U1, THINKING, RESULT]), body([S, U1, sent_back, RESULT, A1, U2])]
    second = explained(tmp_path, bodies, DROPS_THOUGHTS).requests[1]
    assert (second["cause"], second["resent_client_tokens"]) == ("template", 0)
    assert second["resent_template_tokens"] > 150
    assert "preserve_thinking" in second["where"]


def test_a_template_that_moves_the_tools_and_an_option_that_changes_it(tmp_path):
    rows = explained(tmp_path, [body([S, U1]), body(LOOP), body([*LOOP, A1, U2])], MOVES_TOOLS).requests
    assert [row["cause"] for row in rows] == ["first_request", "append", "template"]
    assert "moves the tools" in rows[2]["where"]
    bodies = [body([S, U1], reasoning_effort="low"), body(LOOP, reasoning_effort="high")]
    assert (
        "reasoning_effort" in explained(tmp_path, bodies, "{{ reasoning_effort }}" + TOOLS_FIRST).requests[1]["where"]
    )


def test_reasoning_that_was_written_but_never_sent_back(tmp_path):
    first = body([S, U1], response={"choices": [{"message": {**A1, "reasoning_content": "Hm."}}]})
    second = explained(tmp_path, [first, body([S, U1, A1, U2])]).requests[1]
    assert (second["cause"], second["reply_tokens"]) == ("reasoning_dropped", 0)
    assert second["resent_client_tokens"] >= 40


def counted(messages, prompt_tokens, cached_tokens, **fields):
    return body(messages, (), usage={"prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}, **fields)


def test_a_reply_that_the_server_held_only_in_part_is_no_fault_of_the_client(tmp_path):
    explanation = explained(tmp_path, [counted([S, U1], 370, 0), counted([S, U1, A1, U2], 470, 380)])
    assert (explanation.requests[1]["cause"], explanation.findings) == ("append", [])
    assert 0 < explanation.requests[1]["reply_tokens"] < 50


def test_a_falling_count_on_a_growing_history_points_to_the_servers_template(tmp_path):
    second = explained(tmp_path, [counted([S, U1], 600, 0), counted([S, U1, A1, U2], 500, 20)]).requests[1]
    assert (second["cause"], second["unexplained_tokens"]) == ("template", 0)
    assert second["resent_template_tokens"] > 300


def test_the_block_size_is_inferred(tmp_path):
    sizes = [(size, cached) for size in (480, 552, 979) for cached in (0, size // 528 * 528)]
    rows = explained(
        tmp_path, [counted([user(f"{size} {Writer(size).prose(size)}")], size, cached) for size, cached in sizes]
    ).requests
    assert [row["rounding_tokens"] for row in rows[1::2]] == [480, 24, 451]
    assert {(row["server_cause"], row["evidence"], row["server_where"]) for row in rows[1::2]} == {
        ("rounding", "inferred", "blocks of 528")
    }


def test_a_lost_prefix_is_unexplained_without_evidence(tmp_path):
    main = [counted([S, U1], 370, 0), counted([S, U1, A1, U2], 470, 0)]
    side = counted([user("Give it a title.")], 20, 0)
    row = explained(tmp_path, [main[0], side, main[1]]).requests[2]
    assert (row["server_cause"], row["unexplained_tokens"], row["evidence"]) == ("unexplained", 370, None)
    assert "ran in between" in row["server_where"]
    sized = [
        each | {"options": {"num_ctx": size}}
        for each, size in zip((main[0], side, main[1]), (8192, 2048, 8192), strict=True)
    ]
    assert explained(tmp_path, sized).requests[2]["server_cause"] == "model_reloaded"
    model = shutil.copytree(find_model("weightless").path, tmp_path / "model")
    (model / "config.json").write_text('{"layer_types": ["sliding_attention", "full_attention"]}')
    assert explained(tmp_path, main, model=str(model)).requests[1]["server_cause"] == "no_checkpoint"


@pytest.mark.parametrize(
    ("request_body", "note"),
    [
        (body([S, U1]), "--enable-prompt-tokens-details"),
        (counted([U1], 87, 128), "more tokens are cached"),
        (counted([S, U1], 370, 360), "already warm"),
        (counted([S, U1], 100, 0), "does not fit the text"),
    ],
)
def test_counts_that_cannot_be_trusted_are_named(tmp_path, request_body, note):
    assert note in " ".join(explained(tmp_path, [request_body]).notes)


def test_the_gate_and_the_json_form(tmp_path, cli):
    before, after, _ = MESSAGE_CASES["clock"]
    write_log(tmp_path / "bad", [body(before), body(after)])
    write_log(tmp_path / "good", [body([S, U1]), body(LOOP)])
    assert cli("explain", "good", "--fail-under", 100).returncode == 0
    result = cli("explain", "bad", "--fail-under", 90, "--format", "json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["findings"][0]["cause"] == "volatile_value"
    assert "'It is 10:«02»." in cli("explain", "bad").stdout


def server_causes(result):
    ledger = result.ledger
    assert (ledger[list(PARTS)].sum(axis=1) == ledger.prompt_tokens).all()
    assert ledger.unexplained_tokens.sum() == 0
    return ledger[ledger.lost_tokens > 100]


def test_a_side_request_displaces_the_conversation_on_a_real_server(tmp_path):
    main = [body(messages, conversation_id="main") for messages in ([S, U1], LOOP)]
    bodies = [main[0], body([user("Give it a title.")], (), conversation_id="title"), main[1]]
    config = {"server": {"model": "weightless", "slots": 1}, "load": {"concurrency": 2, "one_at_a_time": True}}
    config |= {
        "workload": {"path": str(write_log(tmp_path / "log", bodies))},
        "sweep": {"server.host_cache_mib": [0, 64]},
    }
    (lost,) = server_causes(run(tmp_path / "run", config)).itertuples()
    assert (lost.arm, lost.server_cause, lost.evidence) == ("correct host_cache_mib=0", "slot_overwritten", "observed")
    assert "title turn 0" in lost.server_where


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"server__cache_tokens": 2048, "load": {"concurrency": 3, "one_at_a_time": True}}, "evicted"),
        ({"server__replicas": 2, "server__routing": "round_robin"}, "routed"),
        ({"server__caching": False}, "caching_off"),
    ],
)
def test_causes_in_the_server(tmp_path, overrides, cause):
    result = simulate(tmp_path, {"server": {"engine": "sglang", "model": "weightless"}}, **overrides)
    assert set(server_causes(result).server_cause) == {cause}


def test_a_run_is_explained_from_its_requests_not_from_its_strategys_name(tmp_path):
    result = simulate(tmp_path, "six-modes", server__model="weightless")
    causes = {arm: set(own) - {"first_request", "append"} for arm, own in result.ledger.groupby("arm").cause}
    assert causes == {
        "correct": set(),
        "dynamic_system": {"volatile_value"},
        "shuffled_tools": {"tools_reordered"},
        "dynamic_profile": {"volatile_value"},
        "sliding_window": {"history_dropped"},
        "text_format": set(),
    }
    assert explain(tmp_path, "weightless").requests == explain(tmp_path).requests
    assert "simulated" in explain(tmp_path).notes[0]
    with (tmp_path / "arms.jsonl").open("a") as passes:
        passes.write('{"arm": "correct", "status": "failed", "error": "contaminated"}\n')
    assert "correct failed: contaminated" in explain(tmp_path).notes
    shutil.rmtree(tmp_path / "text")
    assert explain(tmp_path).findings[0]["before"] is None
    with pytest.raises(UserError, match="stored ledger"):
        explain(tmp_path, "weightless")


@pytest.mark.parametrize("seed", range(8))
def test_the_ledger_adds_up_under_random_edits(tmp_path, seed):
    writer, messages, bodies = Writer(seed), [S, U1], []
    for _ in range(25):
        messages = [*messages, assistant(writer.prose(20)), user(writer.prose(20))]
        start = writer.randrange(len(messages) - 1)
        if writer.random() < 0.5:
            messages[start : start + writer.randrange(3)] = [
                user(writer.sentence()) for _ in range(writer.randrange(1, 3))
            ]
        size = 40 * len(messages)
        bodies.append(counted(messages, size, writer.randrange(size)) if seed % 2 else body(messages))
    assert len(explained(tmp_path, bodies).requests) == 25
