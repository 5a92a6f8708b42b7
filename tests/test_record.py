import json
import socket
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import openai
import pytest

from fake_server import event
from helpers import command_with_url, eventually, launched, run
from prefixbench.chat import user
from prefixbench.workloads.file_agent import TOOLS

BODY = json.dumps({"messages": [user("Hi")], "stream": True, "api_key": "s3cret"}).encode()


def lines(path, count):
    eventually(lambda: path.read_text().count("\n") == count)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_official_client_works_through_it_and_its_log_replays(tmp_path):
    log, messages, counts = tmp_path / "log.jsonl", [user("List the files.")], []
    with (
        launched(tmp_path / "server.log", model="weightless") as (server, _),
        command_with_url("record", "--url", server.url, "--out", log) as url,
    ):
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
