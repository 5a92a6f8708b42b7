"""The session files of pi, Claude Code, Codex and Hermes Agent."""

import pytest
from test_logs import claude, codex, codex_count

from helpers import assistant, system, write_log
from prefixbench.core.messages import text_of, user
from prefixbench.logs.log import read_log

PI_HEADER = {"type": "session", "version": 3, "id": "s", "cwd": "/project"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def calls_of(tmp_path, *files):
    for number, lines in enumerate(files):
        write_log(tmp_path / f"{number}.jsonl", lines)
    log = read_log(tmp_path)
    assert not log.left_out
    return log.calls


def texts(call):
    return [text_of(message) for message in call.request.messages]


def pi(number, message=None, parent=None, **fields):
    parent_id = f"e{parent or number - 1}" if number > 1 else None
    entry = {
        "type": "message",
        "id": f"e{number}",
        "parentId": parent_id,
        "timestamp": f"2026-01-01T00:00:{number:02}Z",
    }
    return entry | ({"message": message} if message else {}) | fields


def said(role, text):
    return codex("message", role=role, content=[{"type": "input_text", "text": text}])


def header(**payload):
    return {"type": "session_meta", "payload": payload}


def test_pi_replays_its_system_prompt_tools_and_usage(tmp_path):
    tools = [{"name": name, "description": "", "parameters": {}} for name in ("ls", "rm")]
    call = {"type": "toolCall", "id": "c1", "name": "ls", "arguments": {}}
    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    lines = [
        PI_HEADER,
        pi(1, system("") | {"sections": {"role": "Be brief.", "cwd": "/a"}, "toolsAdded": tools}),
        pi(2, user("Look.")),
        pi(3, assistant([call], usage={"input": 10, "cacheRead": 80, "cacheWrite": 10}, stopReason="toolUse")),
        pi(4, {"role": "toolResult", "toolCallId": "c1", "content": [image]}),
        pi(5, system("") | {"sections": {"cwd": "/b"}, "toolsRemoved": [{"name": "rm"}]}),
        pi(6, assistant([], stopReason="error")),
        pi(7, assistant("Done.", usage={"input": 0, "cacheRead": 0})),
    ]
    first, second = calls_of(tmp_path, lines)
    assert (texts(first), len(first.request.tools)) == (["Be brief.\n\n/a", "Look."], 2)
    assert (first.reply.prompt_tokens, first.reply.cached_tokens, first.reply.finish_reason) == (100, 80, "tool_calls")
    assert (texts(second)[0], len(second.request.tools), second.reply.cached_tokens) == ("Be brief.\n\n/b", 1, None)
    assert second.request.messages[-1] == {"role": "tool", "tool_call_id": "c1", "content": [IMAGE]}


def test_pi_follows_branches_edits_and_compaction(tmp_path):
    start = [PI_HEADER, pi(1, user("A")), pi(2, assistant("a")), pi(3, user("Wrong")), pi(4, assistant("?"))]
    lines = [
        *start,
        pi(5, user("B"), parent=2),
        pi(6, assistant("b")),
        pi(7, type="context_edit", targetId="e5", replacement={"content": "Short"}),
        pi(8, type="compaction", summary="So far.", firstKeptEntryId="e5"),
        pi(9, user("C")),
        pi(10, assistant("c")),
    ]
    assert list(map(texts, calls_of(tmp_path, start, lines))) == [
        ["A"],
        ["A", "a", "Wrong"],
        ["A", "a", "B"],
        ["<summary>\nSo far.\n</summary>", "Short", "b", "C"],
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_claude_code_session_counts_its_history_once(tmp_path, order):
    lines = []
    for turn, tokens in enumerate((4000, 4500, 5000)):
        lines += [claude(2 * turn + 1, "user", f"Q{turn}")]
        lines += [claude(2 * turn + 2, "assistant", f"A{turn}", id=f"m{turn}", usage={"input_tokens": tokens})]
    calls = calls_of(tmp_path, *[lines[:4] * 2, lines][::order])
    assert [call.reply.prompt_tokens for call in calls] == [4000, 4500, 5000]
    assert len({call.conversation for call in calls}) == 1


def test_a_session_that_repeats_only_its_end_keeps_the_same_stand_in(tmp_path):
    lines = []
    for turn, tokens in enumerate((4000, 4500, 5000)):
        lines += [claude(2 * turn + 1, "user", f"Q{turn}")]
        lines += [claude(2 * turn + 2, "assistant", f"A{turn}", id=f"m{turn}", usage={"input_tokens": tokens})]
    assert len({texts(call)[0] for call in calls_of(tmp_path, lines[:4], lines[2:])}) == 1


def test_claude_codes_attachments_follow_the_tool_results(tmp_path):
    def attachment(number, **fields):
        return {"type": "attachment", "uuid": f"u{number}", "parentUuid": f"u{number - 1}", "attachment": fields}

    lines = [
        claude(1, "user", "Look."),
        claude(2, "assistant", [{"type": "tool_use", "id": "c1", "name": "ls", "input": {}}], id="m1"),
        attachment(3, type="hook_additional_context", hookName="check", content=["Mind the tests."]),
        attachment(4, type="command_permissions", allowedTools=["ls"]),
        claude(5, "user", [{"type": "tool_result", "tool_use_id": "c1", "content": "a.py"}]),
        attachment(6, type="queued_command", prompt="And b.py."),
        claude(7, "assistant", "One.", id="m2"),
        claude(8, "assistant", "Two.", id="m3"),
    ]
    _, second, third = calls_of(tmp_path, lines)
    assert texts(second)[2:] == ["a.py", "<system-reminder>\nMind the tests.\n</system-reminder>", "And b.py."]
    assert texts(third) == [*texts(second), "One."]


def test_a_codex_rollback_drops_the_users_last_turns(tmp_path):
    context = "<environment_context></environment_context>"
    rollback = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    lines = [said("user", "A"), said("assistant", "a"), said("user", "B"), said("user", context)]
    lines += [said("assistant", "b"), rollback, said("user", "C"), said("assistant", "c")]
    assert texts(calls_of(tmp_path, lines)[-1]) == ["A", "a", "C"]


def test_a_codex_fork_branches_but_an_equal_session_counts_again(tmp_path):
    start = [said("user", "A"), said("assistant", "a")]
    parent = [header(id="p"), *start, said("user", "B"), said("assistant", "b")]
    fork = [header(id="f", forked_from_id="p"), header(id="p"), *start, said("user", "C"), said("assistant", "c")]
    calls = calls_of(tmp_path, parent * 2, fork, [header(id="other"), *start])
    assert list(map(texts, calls)) == [["A"], ["A", "a", "B"], ["A", "a", "C"], ["A"]]
    assert calls[2].branched_from is calls[0].request


@pytest.mark.parametrize("usage_first", [True, False])
def test_codex_usage_belongs_to_its_call_before_or_after_the_items(tmp_path, usage_first):
    lines = []
    for tokens in (100, 150, 200):
        pair = [said("assistant", "Yes."), codex_count(tokens, input_tokens=tokens)]
        lines += [said("user", "Go."), *(pair[::-1] if usage_first else pair)]
    assert [call.reply.prompt_tokens for call in calls_of(tmp_path, lines)] == [100, 150, 200]


@pytest.mark.parametrize("fields", [{"system_prompt": "Be brief."}, {"session": {"system_prompt": "Be brief."}}])
def test_hermes_has_its_system_prompt_beside_the_messages(tmp_path, fields):
    (call,) = calls_of(tmp_path, [fields | {"messages": [user("Hi"), assistant("Yes."), user("Unanswered")]}])
    assert list(call.request.messages) == [system("Be brief."), user("Hi")]
