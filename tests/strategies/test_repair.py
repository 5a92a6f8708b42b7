"""What `repair` does with each kind of change."""

import asyncio
import copy
import json

import pytest

from helpers import assistant, by_arm, simulate, system
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.messages import function_tool, text_of, tool_call, tool_result, user

LONG = "The build finished without a warning. " * 30
TALK = [user("Build it."), assistant(LONG), user("Test it.")]
NEXT = [assistant("All tests pass."), user("Ship it.")]
READ, WRITE = (
    function_tool(name, f"Can {name}.\n- fast\n- safe", {"a": {}, "b": {}}, []) for name in ("read", "write")
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
RULE = "Never touch the folder of the accountants, whatever happens."


class Client:
    """Sends fresh objects each time, as a proxy gets them."""

    def __init__(self, context_tokens=100_000):
        self.strategy, self.host, self.sent = make_strategy("repair"), Host(context_tokens), None

    def send(self, messages, tools=(), reply=None, **fields):
        self.given, self.earlier = copy.deepcopy(Request(messages, tools, **fields)), self.sent
        self.sent = asyncio.run(self.strategy.prepare(self.given, self.host))
        assert self.given == Request(messages, tools, **fields)
        self.strategy.observe(self.sent, Reply(reply or assistant("")))
        return self

    @property
    def is_unchanged(self):
        return self.sent is self.given

    @property
    def added(self):
        known = len(self.earlier.messages)
        assert self.sent.messages[:known] == self.earlier.messages
        assert json.dumps(self.sent.tools) == json.dumps(self.earlier.tools)
        return self.sent.messages[known:]


def prompt(text):
    return system(f"You build software.\n{text}\nBe brief.")


def after_change(before, after):
    return Client().send([prompt(before), *TALK]).send([prompt(after), *TALK, *NEXT])


def test_healthy_traffic_is_the_object_that_was_given():
    client, call = Client(), tool_call("c1", "read", {"a": 1})
    first = [prompt("x"), {"role": "user", "content": [IMAGE], "mine": 1}]
    echoed = copy.deepcopy({**call, "content": None})
    echoed["tool_calls"][0]["function"]["arguments"] = '{"a":1}'
    second = [*first, echoed, tool_result("c1", LONG)]
    for messages in (
        first,
        second,
        second,
        [*first, echoed | {"content": ""}, second[-1], *NEXT],
        [*first, *NEXT],
        first,
    ):
        assert client.send(messages, [READ], reply=call).is_unchanged


@pytest.mark.parametrize(
    ("before", "after", "stated"),
    [
        ("Time: 10:00", "Time: 10:01", "Time: 10:01"),
        ("Mood of the user: calm", "Mood of the user: angry", "Mood of the user: angry"),
        ("Files:\n- a.py", "Files:\n- a.py\n- b.py", "- b.py"),
        ("Files:\n- a.py\n- b.py", "Files:\n- b.py", 'No longer listed: "- a.py"'),
        ("Allowed:\nedit files\nForbidden:\npush", "Allowed:\nForbidden:\nedit files\npush", "edit files"),
        ("if a:\n    b()\nc()", "if a:\n    b()\n    c()", "    c()"),
    ],
)
def test_a_change_is_stated_in_the_newest_message(before, after, stated):
    reply, newest = after_change(before, after).added
    assert reply == NEXT[0]
    assert text_of(newest).startswith("[Update to the system prompt.")
    assert text_of(newest).endswith("\n[End of update.]\n\nShip it.")
    assert stated in text_of(newest)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Skills:\n- cook\n- sing", "Skills:\n- sing\n- cook"),
        ("Hello.", "Hello.  \n"),
        ("x-anthropic-billing-header: cch=a1b2c;", "x-anthropic-billing-header: cch=fffff;"),
    ],
)
def test_a_change_that_says_nothing_is_undone(before, after):
    assert after_change(before, after).added == NEXT


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"Time: 10:00\n{RULE}", "Time: 10:01"),
        ("Be kind. Use sudo. Be quick.", "Be kind. Be quick."),
        ("Password: swordfish", "Password: [redacted]"),
        (f"Notes: {RULE}", "Notes: none"),
    ],
)
def test_a_passage_that_is_taken_away_brings_the_prompt_up_to_date(before, after):
    assert after_change(before, after).is_unchanged


def test_tools_keep_their_order_but_never_outlive_the_clients():
    client = Client().send(TALK, [READ, WRITE])
    assert client.send([*TALK, *NEXT], [WRITE, READ]).added == NEXT
    reworded = copy.deepcopy(READ)
    reworded["function"]["description"] += "\n- quiet"
    assert "\n- quiet\n" in text_of(client.send([*TALK, *NEXT * 2], [reworded, WRITE]).added[-1])
    assert client.send([*TALK, *NEXT * 3], [reworded]).is_unchanged
    assert client.send([*TALK, *NEXT * 4], [reworded, WRITE]).is_unchanged


def test_a_retry_is_sent_as_before_and_a_branch_leaves_the_other_behind():
    client = after_change("Time: 10:00", "Time: 10:01")
    first = client.sent.messages[:4]
    assert client.send([prompt("Time: 10:01"), *TALK, *NEXT]).added == []
    retried = client.send([prompt("Time: 10:02"), *TALK, *NEXT]).sent.messages
    assert retried[:4] == first and "10:02" in text_of(retried[-1]) and "10:01" not in str(retried)
    branch = client.send([prompt("Time: 10:03"), *TALK, assistant("One fails."), user("Mend it.")]).sent.messages
    assert branch[:4] == first and "10:03" in text_of(branch[-1]) and "Ship" not in str(branch)


def test_a_question_that_was_rewritten_does_not_return():
    client = Client().send([prompt(""), user("What is 2 + 2?")])
    assert client.send([prompt(""), user("What is 3 + 3?"), assistant(LONG), user("Why?")]).is_unchanged


def test_a_reminder_that_follows_the_newest_message_stays_where_it_was():
    client = Client().send([user(f"One.\n\n{RULE}")])
    assert client.send([user("One."), NEXT[0], user(f"Two.\n\n{RULE}")]).added == [NEXT[0], user("Two.")]
    assert client.send([user("One."), NEXT[0], user("Two."), *NEXT]).is_unchanged


def test_a_floating_note_stays_where_it_was():
    client = Client().send([prompt(""), *TALK, system(RULE)])
    assert client.send([prompt(""), *TALK, *NEXT, system(RULE)]).added == NEXT


def test_regenerated_ids_and_reordered_results_are_undone():
    def step(one, other):
        calls = [tool_call(name, "read", {"a": n})["tool_calls"][0] for n, name in enumerate((one, other))]
        return [assistant(None, tool_calls=calls), tool_result(one, LONG), tool_result(other, "Empty.")]

    assert Client().send([*TALK, *step("a", "b")]).send([*TALK, *step("x", "y"), *NEXT]).added == NEXT
    call, one, other = step("a", "b")
    assert Client().send([*TALK, call, one, other]).send([*TALK, call, other, one, *NEXT]).added == NEXT


def test_a_reply_goes_back_with_its_keys_as_the_model_wrote_them():
    written, returned = tool_call("c", "write", {"b": LONG, "a": 1}), tool_call("c", "write", {"a": 1, "b": LONG})
    client = Client().send(TALK, reply=written).send([*TALK, returned, tool_result("c", "Saved.")])
    assert client.added == [written, tool_result("c", "Saved.")]


def test_a_history_in_one_message_gets_its_note_at_the_end():
    client = Client()
    for turn in range(1, 5):
        client.send([prompt(f"Time: 10:0{turn}"), user(LONG * turn)])
    assert client.sent.messages[0] == prompt("Time: 10:01")
    assert text_of(client.sent.messages[1]).startswith(LONG * 4)
    assert text_of(client.sent.messages[1]).endswith("Time: 10:04")


def test_images_and_unknown_fields_pass_and_their_changes_are_not_hidden():
    picture = {"role": "user", "content": [IMAGE], "mine": 1}
    client = Client().send([prompt("Time: 1"), *TALK]).send([prompt("Time: 2"), *TALK, NEXT[0], picture])
    assert client.added[-1]["content"][-1] == IMAGE and client.added[-1]["mine"] == 1
    for changed in (picture | {"mine": 2}, picture | {"content": []}):
        assert changed in copy.deepcopy(client).send([prompt("Time: 3"), *TALK, NEXT[0], changed, *NEXT]).sent.messages


def test_it_gives_way_to_the_context_a_cheaper_miss_and_another_salt():
    first, second = [prompt("Time: 1"), *TALK], [prompt("Time: 2"), *TALK, *NEXT]
    assert Client(context_tokens=300).send(first).send(second).is_unchanged
    assert Client(context_tokens=2000).send(first).send(second, max_tokens=1800).is_unchanged
    assert (
        Client().send([system(f"{LONG}Time: 1"), TALK[0]]).send([system(f"{LONG}Time: 2"), TALK[0], *NEXT]).is_unchanged
    )
    assert Client().send(first).send(second, options={"cache_salt": "other"}).is_unchanged


@pytest.mark.parametrize("mode", ["dynamic_system", "shuffled_tools", "dynamic_profile"])
def test_it_removes_nine_tenths_of_what_a_mode_costs(tmp_path, mode):
    strategies = ["correct", mode, f"{mode}+repair"]
    tokens = by_arm(simulate(tmp_path, "repair", server__model="weightless", strategies=strategies)).uncached_tokens
    assert tokens[f"{mode}+repair"] - tokens["correct"] <= 0.1 * (tokens[mode] - tokens["correct"])
