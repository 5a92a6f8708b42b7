import asyncio
import gzip
import json
import re
from collections import Counter

import pytest

from helpers import assistant, by_arm, run, simulate, system, write_log
from prefixbench import UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import function_tool, text_of, tool_call, tool_result, user
from prefixbench.core.requests import Request
from prefixbench.core.writer import Writer
from prefixbench.logs.log import read_log
from prefixbench.workloads import Logged

TOOL = function_tool("ls", "List.", {}, [])
CALL = tool_call("c1", "ls", {"dir": "."}, "Looking.")
CHAT = [system("Be brief."), user("What is here?"), CALL, tool_result("c1", "a.py"), assistant("One file.")]
BODIES = [{"model": "m", "messages": CHAT[:end], "tools": [TOOL]} for end in (2, 4)]


def claude(number, kind, content, parent=None, **message):
    line = {"type": kind, "uuid": f"u{number}", "parentUuid": f"u{number - 1 if parent is None else parent}"}
    return line | {
        "timestamp": f"2026-01-01T00:00:{number:02}Z",
        "message": {"role": kind, "content": content, **message},
    }


def codex(kind, **payload):
    return {"type": "response_item", "payload": {"type": kind, **payload}}


def codex_count(total, **last):
    info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
    return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}


ATIF_STEPS = [
    {"source": "user", "message": "What is here?"},
    {
        "source": "agent",
        "message": "Looking.",
        "tool_calls": [{"tool_call_id": "c1", "function_name": "ls", "arguments": {"dir": "."}}],
        "observation": {"results": [{"content": "a.py"}]},
    },
    {"source": "agent", "message": "One file."},
]
SPEAKERS = {"human": "What is here?", "function_call": '{"name": "ls", "arguments": {"dir": "."}}'}
SPEAKERS |= {"observation": "a.py", "gpt": "One file."}
FORMATS = {
    "bodies": BODIES,
    "batch": [{"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(BODIES)],
    "logged calls": [{"request": body, "response": {"usage": {"prompt_tokens": 9}}} for body in BODIES],
    "message list": [CHAT],
    "fine-tuning": [{"messages": CHAT}],
    "tau-bench": [[{"task_id": 1, "traj": CHAT}]],
    "swe-agent": [{"history": [*CHAT[:3], {"role": "tool", "content": "a.py", "tool_call_ids": ["c1"]}, CHAT[4]]}],
    "mini-swe-agent": [{"trajectory_format": "mini", "messages": [*CHAT, {"role": "exit", "content": ""}]}],
    "mlperf": [
        {"conversation_id": "x", "turn": 3, "role": "tool", "tool_results": [CHAT[3]], "delay_seconds": 0.5},
        {"conversation_id": "x", "turn": 1, **CHAT[1], "system": "Be brief.", "tools": [TOOL]},
        {"conversation_id": "x", "turn": 2, **CALL},
        {"conversation_id": "x", "turn": 4, **CHAT[4]},
    ],
    "atif": [{"schema_version": "ATIF-v1.6", "agent": {}, "steps": ATIF_STEPS}],
    "sharegpt": [{"conversations": [{"from": key, "value": value} for key, value in SPEAKERS.items()]}],
    "claude code": [
        {"type": "file-history-snapshot"},
        claude(1, "user", "What is here?"),
        claude(2, "assistant", [{"type": "text", "text": "Looking."}], id="m1"),
        claude(3, "assistant", [{"type": "tool_use", "id": "c1", "name": "ls", "input": {"dir": "."}}], id="m1"),
        claude(
            4, "user", [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "a.py"}]}]
        ),
        claude(5, "assistant", [{"type": "text", "text": "One file."}], id="m2"),
    ],
    "codex": [
        codex("message", role="user", content=[{"type": "input_text", "text": "What is here?"}]),
        codex("reasoning", summary=[{"text": "Hm."}]),
        codex("function_call", name="ls", arguments='{"dir": "."}', call_id="c1"),
        codex("function_call_output", call_id="c1", output="a.py"),
        codex("message", role="assistant", content=[{"type": "output_text", "text": "One file."}]),
    ],
}


def conversations(path, **options):
    return Logged(path=str(path), **options).build(lambda _: None)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_conversation(tmp_path, name):
    (conversation,) = conversations(write_log(tmp_path / "log", FORMATS[name]))
    first, second = conversation.turns
    (call,) = first.reply["tool_calls"]
    assert [text_of(message) for message in first.inputs] == ["What is here?"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("ls", {"dir": "."})
    assert second.inputs == (tool_result(call["id"], "a.py"),)
    assert list(second.recorded.request.messages[-2:]) == [first.reply, *second.inputs]
    assert second.pause_s == {"mlperf": 0.5, "claude code": 1}.get(name, 0)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n \n" + text.replace(b"\n", b"\n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b'"user"', b'"User"'),
        lambda text: json.dumps(BODIES, indent=2).encode(),
        lambda text: b"[\n" + text.replace(b"\n", b",\n", 1) + b"]",
        gzip.compress,
    ],
)
def test_a_log_reads_alike_however_it_is_saved(tmp_path, saved):
    clean = write_log(tmp_path / "a.jsonl", BODIES)
    (tmp_path / "b.jsonl").write_bytes(saved(clean.read_bytes()))
    assert read_log(tmp_path / "b.jsonl").notes == []
    assert conversations(tmp_path / "b.jsonl") == conversations(clean)


def test_bad_lines_are_named_and_the_rest_is_read(tmp_path):
    good = json.dumps(BODIES[0])
    lines = [good[5:], good, "42", '{"messages": [{"role": "robot"}]}', "[" * 100_000, json.dumps(BODIES[1]), good[:40]]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    log = read_log(tmp_path / "log.jsonl")
    assert len(log.calls) == 2
    assert [int(re.search(r"log.jsonl, line (\d+)", note)[1]) for note in log.notes] == [1, 3, 4, 5, 7]
    assert "cut off" in log.notes[-1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"input": "a", "output": "b", "session_id": "s"}', "line 1.*flattened"),
        (b'{"name": "package"}', "no known log format"),
        (b'[{"role": "user", "content": [{"type": "tool_result"}]}]', "Anthropic.*prefixbench record"),
        (b'{\n "messages": [\n  {"role": "user"},\n  oops\n ]\n}', "line 4"),
        (json.dumps(BODIES[0]).encode("utf-16"), "UTF-8"),
        (b"", "no model call"),
    ],
)
def test_a_look_alike_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_log(tmp_path / "log")


def test_a_folder_and_a_glob_are_read_and_other_files_are_named(tmp_path):
    for name, values in {"1.json": BODIES[:1], "2.JSON": BODIES[1:], "package.json": [{}], "notes.txt": []}.items():
        write_log(tmp_path / name, values)
    log = read_log(tmp_path)
    assert [len(call.request.messages) for call in log.calls] == [2, 4]
    assert ["notes.txt" in log.notes[0], "package.json" in log.notes[1]] == [True, True]
    assert len(read_log(tmp_path / "[12].*").calls) == 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("window", [None, 4])
def test_interleaved_requests_are_threaded_and_rebuilt_whole(tmp_path, seed, window):
    writer = Writer(seed)
    histories, bodies = [[] for _ in range(5)], []
    for _ in range(60):
        history = writer.choice(histories)
        history += (
            [assistant(writer.sentence()), user(writer.choice(["Go on.", writer.sentence()]))]
            if history
            else [user(writer.sentence())]
        )
        bodies.append({"messages": [system(f"Time: {len(bodies)}"), *history[-(window or 999) :]]})
    rebuilt = [
        [message for turn in conversation.turns for message in (*turn.inputs, turn.reply) if message]
        for conversation in conversations(write_log(tmp_path / "log", bodies))
    ]
    assert sorted(rebuilt, key=str) == sorted(histories, key=str)


def test_two_conversations_that_begin_alike_part(tmp_path):
    one, other = (
        [user("Hi"), assistant(word), user(f"Why {word}?"), assistant("So."), user(word * 2)] for word in "ab"
    )
    bodies = [{"messages": each[:end]} for end in (1, 3, 5) for each in (one, other)]
    ids = [call.conversation for call in read_log(write_log(tmp_path / "log", bodies)).calls]
    assert ids[2] == ids[4] != ids[3] == ids[5]


def test_claude_code_usage_subagents_rewinds_and_a_stand_in(tmp_path):
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 995, "cache_read_input_tokens": 3000, "output_tokens": 7}
    thought = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    lines = [
        claude(1, "user", "First"),
        claude(2, "assistant", thought, id="m1", usage=usage),
        claude(3, "user", "Mistyped"),
        claude(4, "assistant", "What?", id="m2"),
        claude(5, "user", "Helper's task", parent=99) | {"isSidechain": True},
        claude(6, "assistant", "Done.", id="m3") | {"isSidechain": True},
        claude(7, "user", "Corrected", parent=2),
        claude(8, "assistant", "No call", id="m4", model="<synthetic>"),
        claude(9, "assistant", "Fine.", id="m5"),
    ]
    log = read_log(write_log(tmp_path / "s.jsonl", lines))
    first, _, helper, last = log.calls
    assert (first.reply.prompt_tokens, first.reply.cached_tokens, first.reply.output_tokens) == (4000, 3000, 7)
    assert request_tokens(first.request) == pytest.approx(4000, rel=0.05)
    assert list(helper.request.messages) == [user("Helper's task")]
    assert list(last.request.messages[1:]) == [
        user("First"),
        assistant("Yes.", reasoning_content="Hm."),
        user("Corrected"),
    ]
    assert "stand-in" in log.notes[0]


def test_codex_counts_are_taken_once(tmp_path):
    items = FORMATS["codex"]
    first, second = (
        codex_count(9, input_tokens=9, cached_input_tokens=0),
        codex_count(29, input_tokens=20, cached_input_tokens=8),
    )
    log = read_log(write_log(tmp_path / "log", [*items[:3], first, items[3], first, items[4], second, second]))
    assert [(call.reply.prompt_tokens, call.reply.cached_tokens) for call in log.calls] == [(9, 0), (20, 8)]


def test_as_recorded_sends_the_logs_requests_and_others_rebuild_them(tmp_path, fake):
    history = [user("one"), assistant("1"), user("two"), assistant("2"), user("three")]
    sent = [history[:1], history[:3], history[2:]]
    log = write_log(tmp_path / "log", [{"messages": messages, "reasoning_effort": "low"} for messages in sent])
    server = fake()
    run(
        tmp_path / "run",
        {"server": {"url": server.url}, "workload": {"path": str(log)}, "strategies": ["as_recorded", "correct"]},
    )
    turns = [body["messages"] for body in server.bodies if body.get("reasoning_effort") and "cache_salt" in body]
    assert turns[-6:] == [*sent, history[:1], history[:3], history]


def test_a_long_conversation_ends_at_the_same_turn_in_every_arm(tmp_path):
    messages = [message for n in range(12) for message in (user(Writer(n).prose(200)), assistant("Yes."))]
    log = write_log(tmp_path / "log", [messages, [user(Writer(0).prose(3000)), assistant("No.")]])
    config = {"server": {"model": "weightless", "context": 1024}, "workload": {"path": str(log)}}
    result = simulate(tmp_path / "run", config, strategies=["as_recorded", "sliding_window"])
    assert set(by_arm(result).turns) == {4}
    assert "leaves out 9 turns and 1 whole" in result.meta["servers"]["server-1"]["notes"][-1]


def test_the_history_is_cut_without_a_tokenizer_too(tmp_path):
    async def unknown(request: Request):
        return None

    workload = Logged(path=str(write_log(tmp_path / "log", [[user("字" * 500), assistant("好")] * 4])))
    (cut,) = asyncio.run(workload.fitted(workload.build(), 1500, unknown))
    assert len(cut.turns) == 2


def test_every_sample_imports_or_is_refused_with_its_cause(samples):
    refused = {}
    for path in samples.glob("*/*"):
        if path.name != "SOURCES.txt" and path.parent.name not in ("demo-results", "timings"):
            try:
                assert conversations(path, conversations=500)[0].turns[0].inputs
            except UserError as error:
                refused[path.name] = str(error)
    assert set(refused) == {"airline-few_shot.jsonl", "exec-json-stream.jsonl", "lmcache-taubench-9dc9.jsonl"}
    assert all("flattened" in cause or "codex exec" in cause for cause in refused.values())


def test_the_samples_check_values(samples):
    def usage(path):
        return [(call.reply.prompt_tokens, call.reply.cached_tokens) for call in read_log(samples / path).calls]

    prompt, cached = zip(*usage("claude-code/agtrace-session.jsonl"), strict=True)
    assert (len(prompt), sum(prompt), sum(cached)) == (6, 74 + 5158 + 93553, 93553)
    counts = [(3505, 3072), (3711, 3072), (3815, 3584), (3708, 3072), (3845, 3072), (4017, 3072), (4139, 3968)]
    assert usage("codex/agtrace-session.jsonl") == counts
    assert usage("openhands/*.json") == [(4812, 0), (5002, 0)]
    notes = " ".join(read_log(samples / "claude-code/edge_cases.jsonl").notes)
    assert set(re.findall(r"line (\d+)", notes)) == {"10", "11", "13", "14", "15", "16"}
    assert len(Counter(call.conversation for call in read_log(samples / "tau-bench/*.json").calls)) == 5
