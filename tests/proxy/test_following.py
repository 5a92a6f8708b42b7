"""How the proxy follows conversations, keeps clients apart, and meets faults."""

import json
import threading
from dataclasses import dataclass, field, replace
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

import pytest

from fake_server import DONE, event
from helpers import assistant, command_with_url, eventually, system
from live_proxy import proxied
from prefixbench.core.messages import text_of, user
from prefixbench.core.requests import Request
from prefixbench.proxy import steps
from prefixbench.strategies import Strategy

USAGE = {"prompt_tokens": 9, "completion_tokens": 1}


@dataclass
class Remembering(Strategy):
    """Sends all that it has ever seen, so that any mix-up shows."""

    seen: list[str] = field(default_factory=list, init=False)

    async def prepare(self, request, host):
        self.seen += [text for text in map(text_of, request.messages) if text not in self.seen]
        return replace(request, messages=[user("|".join(self.seen))])


class Failing(Strategy):
    async def prepare(self, request, host):
        raise KeyError("oops")


class Busy(Strategy):
    async def idle(self, host):
        await host.ask(Request([user("background")]), "summary")


class Asking(Strategy):
    async def prepare(self, request, host):
        await host.ask(Request([user("summarise")]), "summary")
        return request


def saying(text):
    return lambda *_: [event({"content": text}, "stop"), event(usage=USAGE), DONE]


def post(url, messages, headers=None, **fields):
    body = json.dumps({"messages": messages, "stream": True, **fields}, indent=1).encode()
    with urlopen(HttpRequest(f"{url}/chat/completions", body, headers or {})) as response:
        return response.read()


@pytest.fixture
def remembered(fake):
    """Gives a function that sends a request, and gives all that the strategy had seen by then."""
    server = fake(script=saying("ok"))
    with proxied(server.url, f"{__name__}.Remembering") as proxy:

        def send(*texts, head="Agent at 10:00", headers=None):
            history = [assistant(text) if text == "ok" else user(text) for text in texts]
            post(proxy.url, [system(head), *history], headers)
            return set(server.bodies[-1]["messages"][0]["content"].split("|")) - {"ok"}

        send.proxy = proxy
        yield send


def test_retries_regenerations_branches_and_side_calls_leave_the_conversation_whole(remembered):
    remembered("a")
    for _ in range(2):
        assert remembered("a", "ok", "b", head="Agent at 10:01") == {"Agent at 10:00", "Agent at 10:01", "a", "b"}
    assert remembered("Name this chat", head="Titles") == {"Titles", "Name this chat"}
    assert remembered("a", "ok", "branch", head="Agent at 10:01") == {"Agent at 10:00", "Agent at 10:01", "a", "branch"}
    seen = remembered("a", "ok", "b", "ok", "c", head="Agent at 10:01")
    assert seen == {"Agent at 10:00", "Agent at 10:01", "a", "b", "c"}


@pytest.mark.parametrize("header", ["Authorization", "X-Api-Key", "X-Session-Id"])
def test_clients_with_other_keys_or_sessions_share_nothing(remembered, header):
    remembered("a", head="PIN 1111", headers={header: "one"})
    assert remembered("a", "ok", "b", head="PIN 2222", headers={header: "two"}) == {"PIN 2222", "a", "b"}
    assert "PIN 1111" in remembered("a", "ok", "b", head="PIN 1112", headers={header: "one"})


def test_two_clients_with_the_same_opening_and_key_share_nothing(remembered):
    assert remembered("a", head="PIN 1111 at 10:00") == {"PIN 1111 at 10:00", "a"}
    assert remembered("a", head="PIN 2222 at 10:00") == {"PIN 2222 at 10:00", "a"}
    assert "1111" not in str(remembered("a", "ok", "b", head="PIN 2222 at 10:01"))
    assert remembered("a", "ok", "b", head="PIN 1111 at 10:00") == {"PIN 1111 at 10:00", "a", "b"}


def test_a_client_from_before_a_restart_is_not_taken_for_a_newer_one(remembered):
    remembered("a", head="You serve Ann.")
    remembered("order 17")
    assert remembered("a", "ok", "b", head="You serve Bob.") == {"You serve Bob.", "a", "b"}
    assert "order 17" not in remembered("order 18", "ok", "b")


def test_null_for_an_empty_reply_continues_the_conversation(fake):
    server = fake(script=saying(""))
    with proxied(server.url, "correct") as proxy:
        post(proxy.url, [user("a")])
        post(proxy.url, [user("a"), assistant(None, tool_calls=None), user("b")])
    assert [(each.conversation, each.turn, each.changed) for each in proxy.outcomes] == [(1, 0, False), (1, 1, False)]


@pytest.mark.parametrize(("limit", "value"), [("MOST_STEPS", 5), ("MOST_CHARS", 10_000)])
def test_memory_is_bounded(remembered, monkeypatch, limit, value):
    monkeypatch.setattr(steps, limit, value)
    for number in range(20):
        remembered(f"{number}" + "x" * 300)
    assert 0 < len(remembered.proxy.guide.steps) <= 5
    assert "Agent at 10:00" not in remembered("0" + "x" * 300, "ok", "b", head="Agent at 10:01")


@pytest.mark.parametrize("strategy", ["correct", "repair", f"{__name__}.Failing"])
def test_an_unchanged_request_goes_on_byte_for_byte(fake, monkeypatch, tmp_path, strategy):
    server, sent, loads = fake(), [], json.loads
    monkeypatch.setattr("fake_server.json.loads", lambda data, **how: sent.append(data) or loads(data, **how))
    with proxied(server.url, strategy, out=tmp_path / "log") as proxy:
        answer = post(proxy.url, [user("größe")], odd=1.0)
    assert json.dumps({"messages": [user("größe")], "stream": True, "odd": 1.0}, indent=1).encode() in sent
    assert answer.startswith(event({"role": "assistant"}))
    line = loads((tmp_path / "log").read_text())
    fault = "the strategy failed with KeyError: 'oops'" if "Failing" in strategy else None
    assert (line["strategy_error"], line["client_request"], line["estimated_saved_tokens"]) == (fault, None, 0)


def test_a_change_that_the_server_refuses_is_taken_back(fake):
    server = fake(script=lambda body, _: len(body["messages"]) == 1 and (400, [b"{}"]))
    with proxied(server.url, f"{__name__}.Remembering") as proxy:
        assert b"ok" in post(proxy.url, [system("s"), user("a")])
    assert server.bodies[-1]["messages"] == [system("s"), user("a")]
    assert "HTTP 400" in proxy.outcomes[-1].fault


@pytest.mark.parametrize("messages", [[user("a"), assistant("ok"), user("b")], [user("another conversation")]])
def test_background_work_has_the_clients_key_and_gives_way_before_its_first_token(fake, messages):
    began = threading.Event()

    def script(body, _):
        if body["messages"] != [user("background")]:
            return saying("ok")()
        began.set()
        return [0.02, b": ping\n\n"] * 10_000

    server, key = fake(key="s3cret", script=script), {"Authorization": "Bearer s3cret"}
    with proxied(server.url, f"{__name__}.Busy", extra_body={"cache_salt": "mine"}) as proxy:
        post(proxy.url, [user("a")], key, stop=["x"], max_tokens=1)
        assert began.wait(60)
        post(proxy.url, messages, key)
        eventually(lambda: server.hung_up)
    side = next(outcome for outcome in proxy.outcomes if outcome.kind == "summary")
    assert (side.background, side.reply.abandoned) == (True, True)
    assert (server.bodies[1]["max_tokens"], "stop" in server.bodies[1]) == (2, False)
    assert {body["cache_salt"] for body in server.bodies} == {"mine"}


def test_a_retry_pays_for_no_second_summary(fake):
    with proxied(fake().url, f"{__name__}.Asking") as proxy:
        for _ in range(2):
            post(proxy.url, [user("a")])
    assert [outcome.kind for outcome in proxy.outcomes] == ["summary", "turn", "turn"]


def test_the_command_takes_options_and_prints_an_estimate(fake, capfd, cli):
    server = fake()
    arguments = ["proxy", "--url", server.url, "--strategy", "sliding_window", "--set"]
    with command_with_url(*arguments, "messages=1", "--context", 4096) as url:
        post(url, [user("task"), assistant("word " * 500), user("b")])
    assert server.bodies[0]["messages"] == [user("task"), user("b")]
    printed = capfd.readouterr().err
    assert printed.count("saved about") == 2
    assert "That is an estimate" in printed
    refused = cli(*arguments, "mesages=1")
    assert (refused.returncode, "did you mean 'messages'" in refused.stderr) == (2, True)
