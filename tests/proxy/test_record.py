import asyncio
import json
import resource
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import anthropic
import openai
import psutil
import pytest

from conftest import PREFIXBENCH
from fake_server import DONE, event
from helpers import command_with_url, eventually, gone, launched, run
from prefixbench.core.messages import user
from prefixbench.core.ports import free_port
from prefixbench.proxy.log_line import conversation_id, logged_fields
from prefixbench.proxy.server import serve
from prefixbench.workloads.file_agent import TOOLS

BODY = json.dumps({"messages": [user("Hi")], "stream": True, "api_key": "s3cret"}).encode()


def lines(path, count):
    eventually(lambda: path.read_text().count("\n") == count)
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def llamacpp(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("server") / "log", model="weightless") as server_and_wait:
        yield server_and_wait


@contextmanager
def recording(upstream, log):
    """Runs `record` in a thread of this process, and gives its URL without /v1."""
    port, loop = free_port(), asyncio.new_event_loop()
    task = loop.create_task(serve(upstream, log, port))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


def post(url, body=BODY, **headers):
    """Gives the status of the answer."""
    try:
        with urlopen(Request(url, body, headers)) as response:
            response.read()
            return response.status
    except HTTPError as error:
        return error.code


def test_the_official_client_works_through_it_and_its_log_replays(tmp_path, llamacpp):
    log, messages, counts = tmp_path / "log.jsonl", [user("List the files.")], []
    with command_with_url("record", "--url", llamacpp[0].url, "--out", log) as url:
        client = openai.OpenAI(base_url=url, api_key="s3cret")
        model = client.models.list().data[0].id
        for stream in (True, False, True, False):
            options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            answer = client.chat.completions.create(
                model=model, messages=messages, tools=TOOLS, max_tokens=3, **options
            )
            chunks = list(answer) if stream else [answer]
            text = "".join((c.delta if stream else c.message).content or "" for chunk in chunks for c in chunk.choices)
            counts.append(chunks[-1].usage.prompt_tokens)
            messages += [{"role": "assistant", "content": text}, user(f"Go on, step {len(counts)}.")]
        logged = lines(log, 4)
    assert [line["ttft_s"] is None for line in logged] == [False, True, False, True]
    assert logged[0]["response"]["choices"][0]["message"]["content"] == messages[1]["content"]
    assert "s3cret" not in log.read_text()
    assert log.stat().st_mode & 0o077 == 0
    config = {
        "server": {"model": "weightless"},
        "workload": {"path": str(log)},
        "strategies": ["as_recorded", "correct"],
    }
    assert list(run(tmp_path / "run", config).requests.prompt_tokens) == counts * 2


def test_bytes_pass_unchanged_and_unbuffered_and_a_disconnect_reaches_the_server(tmp_path, fake):
    first = b": odd  spacing\r\n\r\n" + event({"content": "a"})
    server = fake(key="k", script=lambda *_: [first, *[0.05, b": ping\n\n"] * 10_000], pages={"/x?a=%2F": b"page"})
    log = tmp_path / "log.jsonl"
    with command_with_url("record", "--url", f"{server.url}/v1", "--out", log) as url:
        assert urlopen(url.removesuffix("/v1") + "/x?a=%2F").read() == b"page"
        with urlopen(Request(f"{url}/chat/completions", BODY, {"Authorization": "Bearer k"})) as response:
            assert response.read(len(first)) == first
        eventually(lambda: server.hung_up)
        (line,) = lines(log, 1)
        with pytest.raises(OSError, match="401"):
            urlopen(f"{url}/chat/completions", BODY)
        assert lines(log, 2)[1]["error"] == "HTTP 401"
    assert server.bodies[0] == json.loads(BODY)
    assert (line["complete"], line["error"]) == (False, None)
    assert "s3cret" not in log.read_text()


def test_an_absent_server_gives_502_and_a_log_is_never_overwritten(tmp_path, cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        upstream = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with command_with_url("record", "--url", upstream, "--out", tmp_path / "log") as url:
            assert urlsplit(url).hostname == "127.0.0.1"
            with pytest.raises(OSError, match="502"):
                urlopen(f"{url}/chat/completions", BODY)
    before = (tmp_path / "log").read_bytes()
    assert cli("record", "--url", upstream, "--out", "log").returncode == 2
    assert (tmp_path / "log").read_bytes() == before != b""


def ask_responses(root, stream):
    client = openai.OpenAI(base_url=f"{root}/v1", api_key="s3cret")
    options = {"instructions": "Be brief.", "max_output_tokens": 3, "prompt_cache_key": "mine"}
    answer = client.responses.create(model="weightless", input="List the files.", stream=stream, **options)
    if stream:
        answer = list(answer)[-1].response
    return answer.output_text, answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens


def ask_messages(root, stream):
    client = anthropic.Anthropic(base_url=root, api_key="s3cret", default_headers={"X-Session-Id": "mine"})
    body = {"model": "weightless", "system": "Be brief.", "messages": [user("List the files.")], "max_tokens": 3}
    if stream:
        with client.messages.stream(**body) as events:
            answer = events.get_final_message()
    else:
        answer = client.messages.create(**body)
    cached = answer.usage.cache_read_input_tokens
    return answer.content[0].text, answer.usage.input_tokens + cached, cached


@pytest.mark.parametrize(
    ("api", "ask", "system_field"), [("responses", ask_responses, "instructions"), ("messages", ask_messages, "system")]
)
def test_the_other_two_apis_are_logged_in_chat_form(tmp_path, llamacpp, capsys, api, ask, system_field):
    with recording(llamacpp[0].url, tmp_path / "log") as root:
        seen = [ask(root, stream) for stream in (True, False, True)]
    logged = lines(tmp_path / "log", 3)
    for line, (text, prompt, cached) in zip(logged, seen, strict=True):
        assert (line["api"], line["server"], line["conversation_id"], line["complete"]) == (
            api,
            "llamacpp",
            "mine",
            True,
        )
        assert line["request"][system_field] == "Be brief."
        assert line["response"]["choices"][0]["message"]["content"] == text != ""
        usage = {"prompt_tokens": prompt, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": cached}}
        assert line["response"]["usage"] == usage
        assert line["utc_offset_s"] == time.localtime().tm_gmtoff
    assert seen[2][2] == seen[0][1] - 1  # all but the last token of a repeated prompt
    assert [line["ttft_s"] is None for line in logged] == [False, True, False]
    assert "s3cret" not in (tmp_path / "log").read_text()
    printed = capsys.readouterr()
    assert printed.out == f"{root}/v1\n"
    assert any("Anthropic" in line and line.endswith(root) for line in printed.err.splitlines())


@pytest.mark.parametrize("stream", [True, False])
def test_the_timed_client_gets_the_same_reply_in_each_api(llamacpp, stream):
    server, wait = llamacpp
    history, common = [user("Name the files.")], {"stream": stream, "temperature": 0}
    bodies = {
        "chat": {"messages": history, "max_tokens": 3, "stream_options": {"include_usage": True}},
        "responses": {"input": history, "max_output_tokens": 3},
        "messages": {"messages": history, "max_tokens": 3},
    }
    replies = [wait(server.client.chat(body | common, False, api)) for api, body in bodies.items()]
    assert {(reply.error, reply.output_tokens, reply.ttft_s is not None) for reply in replies} == {(None, 3, stream)}
    assert len({(reply.prompt_tokens, reply.message["content"]) for reply in replies}) == 1


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"x-opencode-session-id": "mine"}, {}),
        ({"x-session-affinity": "mine"}, {}),
        ({"session-id": "parent", "thread-id": "mine"}, {"prompt_cache_key": "parent"}),
        ({"session-id": "mine"}, {}),
        ({}, {"prompt_cache_key": "mine"}),
        ({}, {"client_metadata": {"session_id": "mine"}}),
        ({}, {"metadata": {"user_id": '{"device_id": "d", "session_id": "mine"}'}}),
        ({}, {"metadata": {"user_id": "user_1_account__session_mine"}}),
    ],
)
def test_a_session_is_named_as_each_agent_names_it(headers, body):
    assert conversation_id(headers, body) == "mine"


def test_fields_that_bear_on_the_cache_are_kept_and_credentials_are_not():
    tool = {"name": "login", "input_schema": {"properties": {"password": {"type": "string"}}}}
    kept = {"cache_prompt": False, "cache_salt": "a", "id_slot": 1, "lora": [{"id": 0, "scale": 1}], "tools": [tool]}
    kept |= {"thinking": {"budget_tokens": 9}, "output_config": {"effort": "low"}, "previous_response_id": "resp_1"}
    assert logged_fields(kept | {"extra_headers": {"a": "s3cret"}, "mcp_servers": [{"token": "s3cret"}]}) == kept
    remote = {"type": "mcp", "authorization": "s3cret", "headers": {"a": "s3cret"}, "server_url": "http://a/?k=s3cret"}
    assert "s3cret" not in str(logged_fields({"tools": [remote], "chat_template_kwargs": {"api_key": "s3cret"}}))


def test_a_web_page_cannot_reach_the_server(tmp_path, fake):
    server = fake()
    with recording(server.url, tmp_path / "log") as root:
        url, port = f"{root}/v1/chat/completions", urlsplit(root).port
        for host in (f"site.invalid:{port}", "127.0.0.1.site.invalid", "localhost:1@site.invalid"):
            assert post(url, Host=host) == 403
        for origin in ("https://site.invalid", "null", "http://127.0.0.1:1"):
            assert post(url, Origin=origin) == 403
        assert post(f"{root}/slots", None, **{"Sec-Fetch-Site": "cross-site"}) == 403
        assert server.bodies == server.paths == []
        assert post(url, Host=f"localhost:{port}") == post(url, Origin=root) == 200


def test_a_model_call_that_cannot_be_logged_is_named(tmp_path, fake, capsys):
    with recording(fake().url, tmp_path / "log") as root:
        for path in ("/v1/completions", "/api/chat", "/v1/messages/count_tokens"):
            post(root + path)
        post(f"{root}/v1/responses", None, Upgrade="websocket")
        post(f"{root}/v1/messages", b"[]")
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Not logged")]
    for words, line in zip(["/v1/completions", "/api/chat", "WebSocket", "JSON object"], said, strict=True):
        assert words in line
    assert (tmp_path / "log").read_text() == ""


def test_odd_text_and_counts_are_logged_or_named(tmp_path, fake, capsys):
    usage = {"prompt_tokens": "12", "completion_tokens": 1.0, "cached_tokens": -4}
    server = fake(script=lambda *_: [event({"content": [{"type": "text", "text": "a"}]}, "stop", usage=usage), DONE])
    body = {"messages": [user("größe \ud83d")]}
    with recording(server.url, tmp_path / "log") as root:
        post(f"{root}/v1/chat/completions", json.dumps(body).encode())
    (line,) = lines(tmp_path / "log", 1)
    assert (line["request"], line["complete"], line["server"]) == (body, True, None)
    usage = {"prompt_tokens": 12, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": None}}
    assert line["response"]["usage"] == usage
    assert "cached_tokens is -4" in capsys.readouterr().err


def test_no_request_waits_for_the_servers_name(tmp_path, fake):
    answered = threading.Event()
    server = fake(pages={"/v1/models": lambda: answered.wait(60) and b'{"data": [{"owned_by": "library"}]}'})
    with recording(server.url, tmp_path / "log") as root:
        assert post(f"{root}/v1/chat/completions") == 200
        answered.set()
    assert lines(tmp_path / "log", 1)[0]["server"] == "ollama"


def test_a_servers_escape_codes_do_not_reach_the_terminal(tmp_path, fake, capsys, cli):
    server = fake(script=lambda *_: [event({"content": "a"}, "\x1b]0;title\x07\x1b[2J"), DONE])
    with recording(server.url, tmp_path / "log") as root:
        post(f"{root}/v1/chat/completions")
    result = cli("run", "smoke", "--url", server.url)
    for printed in (capsys.readouterr().err, result.stdout + result.stderr):
        assert "]0;title" in printed
        assert not {"\x1b", "\x07"} & set(printed)


@contextmanager
def started(prepare, *arguments):
    """Starts a command after calling `prepare` in its process. Gives the process and the URL that it printed."""
    command = [*PREFIXBENCH, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=prepare, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_a_full_disk_ends_the_recording_at_once_and_leaves_whole_lines(tmp_path, fake):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    log = tmp_path / "log"
    with started(small_disk, "record", "--url", fake(script=lambda *_: [DONE]).url, "--out", log) as (process, url):
        for size in (10, 2 << 20):
            assert post(f"{url}/chat/completions", json.dumps({"messages": [user("a" * size)]}).encode()) == 200
        assert process.wait(60) == 1
        assert "recording has stopped. The file holds 1 whole request" in process.stderr.read()
    assert lines(log, 1)[0]["request"] == {"messages": [user("a" * 10)]}


@pytest.mark.parametrize("command", ["record", "serve"])
def test_sigterm_ends_a_command_that_a_script_started_in_the_background(tmp_path, fake, command):
    def as_under_ampersand():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    options = {
        "record": ["--url", fake().url, "--out", tmp_path / "log"],
        "serve": ["llamacpp", "--model", "weightless"],
    }
    with started(as_under_ampersand, command, *options[command]) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == {"record": 0, "serve": 130}[command]
        assert gone(children)
