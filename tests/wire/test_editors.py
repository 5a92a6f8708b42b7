import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixbench.core.messages import map_text, tool_call, tool_result, user, with_text
from prefixbench.wire.editors import EDITORS
from prefixbench.wire.editors.base import NotEditableError
from prefixbench.wire.relays import RELAYS

MARK = {"cache_control": {"type": "ephemeral"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"a":1}'}, "extra": "SIGNED"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "PIXELS"}}
BODIES = {
    "chat": {
        "odd": {"x": None},
        "tools": [{"type": "custom", "custom": {}}, {"type": "function", "function": {"name": "read"}, **MARK}],
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "old rules", **MARK}]},
            {"role": "user", "content": [{"type": "text", "text": "old"}, {"type": "image_url", "image_url": {}}]},
            {"role": "assistant", "content": "old", "tool_calls": [CALL], "reasoning_details": ["SIGNED"]},
            {"role": "tool", "tool_call_id": "c1", "content": "old result", "odd": 1},
        ],
    },
    "messages": {
        "system": [{"type": "text", "text": "billing"}, {"type": "text", "text": "old rules", **MARK}],
        "tools": [{"type": "web_search_1", "name": "web"}, {"name": "read", "input_schema": {}, **MARK}],
        "messages": [
            {"role": "user", "content": [IMAGE, {"type": "text", "text": "old"}, {"type": "document", "source": {}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm", "signature": "SIGNED"},
                    {"type": "redacted_thinking", "data": "HIDDEN"},
                    {"type": "text", "text": "old", "citations": []},
                    {"type": "tool_use", "id": "c1", "name": "read", "input": {"a": 1}, "caller": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "old result", "is_error": True},
                    {"type": "text", "text": "an old reminder", **MARK},
                ],
            },
            {"role": "system", "content": "an old note", "clear_at": "next_user_message"},
        ],
    },
    "responses": {
        "instructions": "old rules",
        "tools": [{"type": "custom", "name": "patch"}, {"type": "function", "name": "read", "strict": True}],
        "input": [
            {"role": "developer", "content": "more old rules"},
            {"role": "user", "content": [{"type": "input_text", "text": "old"}, {"type": "input_image"}], "id": "m1"},
            {"type": "reasoning", "id": "r1", "summary": [], "encrypted_content": "SIGNED"},
            {"role": "assistant", "id": "m2", "content": [{"type": "output_text", "text": "old", "annotations": []}]},
            {"type": "custom_tool_call", "id": "f1", "call_id": "c1", "name": "patch", "input": "text"},
            {"type": "custom_tool_call_output", "id": "o1", "call_id": "c1", "output": "old result"},
        ],
    },
}
each_api = pytest.mark.parametrize("api", BODIES)


@each_api
def test_an_edit_changes_its_text_and_nothing_else(api):
    editor = EDITORS[api](copy.deepcopy(BODIES[api]))
    edited = [map_text(message, lambda text: text.replace("old", "old!")) for message in editor.request.messages]
    written = editor.write(replace(editor.request, messages=edited))
    assert written == json.loads(json.dumps(BODIES[api]).replace("old", "old!"))
    assert editor.write(editor.request) == editor.body == BODIES[api]


@each_api
@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(edits=st.lists(st.sampled_from(["keep", "extend", "add"]), min_size=6, max_size=6))
def test_what_is_written_reads_back_as_what_the_strategy_gave(api, edits):
    editor, messages = EDITORS[api](BODIES[api]), []
    for number, (message, edit) in enumerate(zip(editor.request.messages, edits, strict=False)):
        messages.append(with_text(message, after=" more") if edit == "extend" else message)
        if edit == "add" and message["role"] != "assistant":
            messages += [user("new"), tool_call(f"n{number}", "read", {}, "hm"), tool_result(f"n{number}", "text")]
    tools = [{"type": "function", "function": {"name": "new", "parameters": {}}}, *editor.request.tools]
    request = replace(editor.request, messages=messages, tools=tools)
    written = editor.write(request)
    assert EDITORS[api](written).request == request
    assert all(tool in written["tools"] for tool in BODIES[api]["tools"])
    assert "SIGNED" in json.dumps(written)


def test_a_history_that_only_the_server_holds_is_not_edited():
    with pytest.raises(NotEditableError, match="previous_response_id"):
        EDITORS["responses"]({"input": "a", "previous_response_id": "resp_1"})


@pytest.mark.parametrize("piece_bytes", [1, 7, 10_000])
@pytest.mark.parametrize("end", ["\n\n", "\r\n\r\n"])
def test_a_hidden_call_stays_hidden_however_the_stream_and_its_name_are_split(piece_bytes, end):
    pieces = [(0, {"name": "reco"}), (0, {"name": "ver"}), (0, {"arguments": "{}"}), (1, {"name": "re"})]
    choices = [{"delta": {"tool_calls": [{"index": index, "function": function}]}} for index, function in pieces]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    data = "".join(f"data: {json.dumps({'choices': [choice]})}{end}" for choice in choices).encode()
    relay = RELAYS["chat"]({}, {"recover"}, int)
    relay.begin_round(is_last=False)
    shown = b"".join(relay.feed(data[start : start + piece_bytes]) for start in range(0, len(data), piece_bytes))
    deltas = [json.loads(event[5:])["choices"][0]["delta"] for event in shown.decode().split(end) if event]
    assert [call for delta in deltas for call in delta.get("tool_calls", ())] == [
        {"index": 0, "function": {"name": "re"}}
    ]
    assert not relay.goes_on
