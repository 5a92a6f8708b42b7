import copy
import json
import urllib.request

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assistant, launched, system
from prefixbench.core.messages import text_of, tool_result, user
from prefixbench.engines.facts import facts_of
from prefixbench.wire.requests.convert import api_of, session_of, to_chat

SERVERS = (None, "vllm", "sglang", "llamacpp")
LENIENT = "{% for m in messages %}{{ m.content }}{% endfor %}"
STRICT = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}" + LENIENT
SILENT = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
HEADER = "x-anthropic-billing-header: v=1; cch={};"
SCHEMA = {"type": "object", "properties": {}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


MESSAGES = {
    "system": [text(HEADER.format("12ab9")), text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "ls", "description": "List.", "input_schema": SCHEMA}],
    "messages": [
        user("What is here?"),
        assistant(
            [
                {"type": "thinking", "thinking": "One.", "signature": ""},
                {"type": "thinking", "thinking": "Two.", "signature": ""},
                text("Looking."),
                {"type": "tool_use", "id": "c1", "name": "ls", "input": {"dir": "é", "all": True}},
            ]
        ),
        user([text("Before."), {"type": "tool_result", "tool_use_id": "c1", "content": [text("a"), text("b")]}]),
        system("Late."),
        user("Go on."),
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [
        {"type": "function", "name": "ls", "description": "List.", "parameters": SCHEMA},
        {"type": "custom", "name": "patch", "description": "Edit."},
        {"type": "namespace", "name": "goals", "description": "", "tools": [{"type": "function", "name": "get"}]},
    ],
    "input": [
        user([text("What is here?", "input_text")]),
        {
            "type": "reasoning",
            "id": "r",
            "summary": [text("Short.", "summary_text")],
            "content": [text("One.", "reasoning_text"), text("Two.", "reasoning_text")],
        },
        {"type": "message", **assistant([text("Looking.", "output_text")])},
        {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "a"},
        {"role": "developer", "content": "Late."},
        user("Go on."),
    ],
}


def converted(body, server=None, template=None):
    return to_chat(body, api_of(body), facts_of(server).api_rules, template).request


@pytest.mark.parametrize(
    ("server", "top", "thought", "after_the_call"),
    [
        (None, HEADER.format("12ab9") + "\nBe brief.", "One.\nTwo.", [user("Before."), tool_result("c1", "a\nb")]),
        ("vllm", "Be brief.", "One.Two.", [tool_result("c1", "a\nb"), user("Before.")]),
        (
            "sglang",
            HEADER.format("12ab9") + "\nBe brief.",
            "One.\nTwo.",
            [user("Before."), tool_result("c1", [text("a"), text("b")])],
        ),
        ("llamacpp", HEADER.format("fffff") + "Be brief.", "One.Two.", [user("Before."), tool_result("c1", "ab")]),
    ],
)
def test_each_server_reads_messages_in_its_own_way(server, top, thought, after_the_call):
    request = converted(MESSAGES, server, LENIENT)
    first, _, reply, *rest = request.messages
    assert first == system(top)
    assert reply["reasoning" if server == "vllm" else "reasoning_content"] == thought
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"dir": "é", "all": True}
    assert rest == [*after_the_call, system("Late."), user("Go on.")]
    assert request.tools[0]["function"] == {"name": "ls", "description": "List.", "parameters": SCHEMA}


@pytest.mark.parametrize(
    ("server", "template", "texts"),
    [
        ("vllm", STRICT, ["Top.Late.", "Hi"]),
        ("vllm", SILENT, ["Top.", "Hi", "Late."]),
        ("sglang", STRICT, ["Top.", "Hi\n\n<system>Late.</system>"]),
        ("sglang", SILENT, ["Top.", "Hi\n\n<system>Late.</system>"]),
        ("llamacpp", STRICT, ["Top.", "Hi", "Late."]),
    ],
)
def test_a_late_system_message_goes_where_the_template_allows(server, template, texts):
    body = {"system": "Top.", "messages": [user("Hi"), system("Late.")]}
    assert list(map(text_of, converted(body, server, template).messages)) == texts


def test_sglang_clears_a_system_message_once_a_user_message_follows():
    messages = [user("Hi"), system("Now.") | {"clear_at": "next_user_message"}, assistant("Yes."), user("More")]
    sizes = [len(converted({"system": "Top.", "messages": messages[:end]}, "sglang").messages) for end in (2, 4)]
    assert sizes == [3, 4]


@pytest.mark.parametrize(
    ("server", "template", "top", "late"),
    [
        (None, STRICT, "Be brief.", [{"role": "developer", "content": "Late."}]),
        ("vllm", LENIENT, "Be brief.\n\nLate.", []),
        ("vllm", LENIENT + "{# 'developer' #}", "Be brief.", [{"role": "developer", "content": "Late."}]),
        ("sglang", LENIENT, "Be brief.", [system("Developer instructions:\nLate.")]),
        ("sglang", STRICT, "Be brief.\n\nDeveloper instructions:\nLate.", []),
        ("llamacpp", STRICT, "Be brief.", [system("Late.")]),
    ],
)
def test_a_developer_message_goes_where_the_server_puts_it(server, template, top, late):
    messages = converted(RESPONSES, server, template).messages
    assert (messages[0], messages[4:-1]) == (system(top), late)


@pytest.mark.parametrize(
    ("server", "thought", "tools"),
    [
        (None, "One.\nTwo.", ["ls", "patch", "goals__get"]),
        ("vllm", "One.", ["ls", "patch", "goals__get"]),
        ("sglang", "Short.", ["ls", "patch"]),
        ("llamacpp", "One.", ["ls"]),
    ],
)
def test_each_server_reads_reasoning_and_tools_in_its_own_way(server, thought, tools):
    request = converted(RESPONSES, server)
    reply = request.messages[2]
    assert (reply["content"], reply["tool_calls"][0]["id"]) == ("Looking.", "c1")
    assert reply["reasoning" if server == "vllm" else "reasoning_content"] == thought
    assert [tool["function"]["name"] for tool in request.tools] == tools


def test_images_stay_parts_and_a_document_is_reported():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("Shot."), image]}
    body = {"messages": [user([result, {"type": "document", "source": {}}])]}
    assert converted(body).messages == [tool_result("c1", [text("Shot."), IMAGE])]
    assert converted(body, "vllm").messages == [tool_result("c1", "Shot."), user([IMAGE])]
    assert to_chat(body, "messages").unread == ["document"]
    body = {"input": [user([{"type": "input_image", "image_url": IMAGE["image_url"]["url"]}, {"type": "input_file"}])]}
    assert (converted(body).messages, to_chat(body, "responses").unread) == ([user([IMAGE])], ["input_file"])


def test_options_get_their_chat_names_unless_the_server_ignores_them():
    body = MESSAGES | {"tool_choice": {"type": "any"}, "output_config": {"effort": "low"}, "cache_salt": "s"}
    assert converted(body, "vllm").options == {"tool_choice": "required", "reasoning_effort": "low", "cache_salt": "s"}
    assert converted(body, "llamacpp").options == {"tool_choice": "required"}
    body = RESPONSES | {"tool_choice": {"type": "function", "name": "ls"}, "reasoning": {"effort": "high"}}
    choice = {"type": "function", "function": {"name": "ls"}}
    assert converted(body, "sglang").options == {"tool_choice": choice, "reasoning_effort": "high"}


@pytest.mark.parametrize(
    ("body", "api", "session"),
    [
        ({"messages": [user("Hi")]}, "chat", None),
        ({"model": "m", "input": "Hi", "prompt_cache_key": "k"}, "responses", "k"),
        ({"model": "m", "input": "Hi", "encoding_format": "float"}, None, None),
        (RESPONSES | {"client_metadata": {"thread_id": "t"}, "prompt_cache_key": "k"}, "responses", "t"),
        (MESSAGES | {"metadata": {"user_id": "user_1_account__session_a-b"}}, "messages", "a-b"),
        (MESSAGES | {"metadata": {"user_id": '{"device_id":"d","session_id":"a-b"}'}}, "messages", "a-b"),
        (MESSAGES | {"metadata": {"user_id": "someone"}}, "messages", None),
    ],
)
def test_a_body_shows_its_api_and_session(body, api, session):
    assert (api_of(body), session_of(body, api)) == (api, session)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data(), st.sampled_from(SERVERS), st.sampled_from([LENIENT, STRICT]), st.sampled_from(["messages", "input"]))
def test_any_order_of_items_keeps_the_users_words_and_leaves_the_body_alone(data, server, template, key):
    api, whole = ("messages", MESSAGES) if key == "messages" else ("responses", RESPONSES)
    body = whole | {key: data.draw(st.lists(st.sampled_from(whole[key]), max_size=8))}
    before = copy.deepcopy(body)
    prompt = json.dumps(to_chat(body, api, facts_of(server).api_rules, template).request.messages)
    assert body == before
    for words in ("What is here?", "Go on.", "Late.", "Looking."):
        assert prompt.count(words) == json.dumps(body).count(words)


@pytest.mark.engines
def test_llamacpp_makes_the_same_prompt_of_a_body_and_of_its_conversion(tmp_path):
    def usage(path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{server.url}/v1/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)["usage"]

    with launched(tmp_path / "log", engine="llamacpp", model="weightless", slots=1) as (server, _):
        for body in (MESSAGES, RESPONSES):
            native = usage(api_of(body), body | {"max_tokens": 1, "max_output_tokens": 1})
            tokens = native["input_tokens"] + native.get("cache_read_input_tokens", 0)
            request = converted(body, "llamacpp")
            chat = usage("chat/completions", {"messages": request.messages, "tools": request.tools, "max_tokens": 1})
            # The server always computes the last token again.
            assert (chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]) == (tokens, tokens - 1)
