"""What `repair` promises, on clients that do any of the things that break a prefix."""

import asyncio
import copy
from itertools import count
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assistant, system
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.messages import function_tool, text_of, tool_call, tool_result, user
from prefixbench.core.writer import Writer

REMINDER = "Answer in whole sentences, and name each file that you change."


class RestlessClient:
    """Each of its habits is a method. All text that it writes is unique, so that what it takes away can be sought."""

    def __init__(self, seed):
        self.rng, self.writer, self.numbers = Random(seed), Writer(seed), count()
        self.clock, self.has_reminder, self.taken_away = 0, False, []
        self.rules = [self.text() for _ in range(4)]
        self.notes = []
        self.tools = [function_tool(name, self.text(), {}, []) for name in "abcd"]
        self.steps = [[user(self.text())]]

    def text(self):
        return f"{self.writer.prose(20)} ({next(self.numbers)})"

    def request(self):
        history = copy.deepcopy([message for step in self.steps for message in step])
        if self.has_reminder and history[-1]["role"] == "user":
            history[-1]["content"] += f"\n\n{REMINDER}"
        lines = [f"Time: {self.clock}", *self.rules, "", "Notes:", *self.notes]
        return Request([system("\n".join(lines)), *history], copy.deepcopy(self.tools))

    def talk(self):
        self.steps.append([assistant(self.text()), user(self.text())])

    def call_tools(self):
        ids = [f"call{next(self.numbers)}" for _ in range(self.rng.randint(1, 3))]
        calls = [tool_call(each, "a", {"text": self.text()})["tool_calls"][0] for each in ids]
        self.steps.append([assistant(None, tool_calls=calls), *(tool_result(each, self.text()) for each in ids)])

    def tick(self):
        self.clock += 1

    def shuffle(self):
        self.rng.shuffle(self.tools)
        self.rng.shuffle(self.rules)
        for step in self.steps:
            step[1:] = self.rng.sample(step[1:], len(step) - 1)

    def regenerate_ids(self):
        for step in self.steps:
            for call in step[0].get("tool_calls", ()):
                result = next(message for message in step if message.get("tool_call_id") == call["id"])
                call["id"] = result["tool_call_id"] = f"call{next(self.numbers)}"

    def add_note(self):
        self.notes.insert(self.rng.randint(0, len(self.notes)), self.text())

    def toggle_reminder(self):
        self.has_reminder = not self.has_reminder

    def remove_rule(self):
        if len(self.rules) > 1:
            self.taken_away.append(self.rules.pop(self.rng.randrange(len(self.rules))))

    def remove_tool(self):
        if self.tools:
            self.taken_away.append(self.tools.pop()["function"]["description"])

    def clear_result(self):
        results = [message for step in self.steps for message in step[1:] if message["role"] == "tool"]
        if results and results[0]["content"] != "[cleared]":
            self.taken_away.append(results[0]["content"])
            results[0]["content"] = "[cleared]"

    def drop_oldest(self):
        self._drop(1)

    def rewind(self):
        self._drop(-1)

    def _drop(self, index):
        if len(self.steps) > 1:
            self.taken_away += [text for text in map(text_of, self.steps.pop(index)) if len(text) > 20]


HABITS = ["tick", "shuffle", "regenerate_ids", "add_note", "toggle_reminder"] * 3
HABITS += ["remove_rule", "remove_tool", "clear_result", "drop_oldest", "rewind"]
TURNS = st.tuples(st.lists(st.sampled_from(HABITS), max_size=2), st.sampled_from(["talk", "call_tools", "tick"]))


def lines_of(request):
    return {line for message in request.messages for line in text_of(message).split("\n") if line}


def assert_calls_keep_their_results(sent, asked):
    def outcomes(request):
        waiting, found = {}, []
        for message in request.messages:
            if message["role"] == "tool":
                found.append((waiting.pop(message["tool_call_id"]), text_of(message).split("\n")[0]))
            else:
                assert not waiting
                waiting = {call["id"]: call["function"]["arguments"] for call in message.get("tool_calls") or ()}
        assert not waiting
        return sorted(found)

    assert outcomes(sent) == outcomes(asked)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(seed=st.integers(0, 1000), turns=st.lists(TURNS, min_size=4, max_size=14))
def test_nothing_is_lost_and_nothing_returns(seed, turns):
    async def play():
        client, strategy, host = RestlessClient(seed), make_strategy("repair"), Host(100_000)
        for habits, move in turns:
            for habit in (*habits, move):
                getattr(client, habit)()
            asked = client.request()
            sent = await strategy.prepare(asked, host)
            strategy.observe(sent, Reply())
            assert asked == client.request()
            assert lines_of(asked) <= lines_of(sent)
            times = [line for m in sent.messages for line in text_of(m).split("\n") if line.startswith("Time: ")]
            assert times[-1] == f"Time: {client.clock}"
            assert_calls_keep_their_results(sent, asked)
            assert sorted(map(str, sent.tools)) == sorted(map(str, asked.tools))
            assert not any(text in str(sent) for text in client.taken_away)
            assert (REMINDER in str(sent)) == (REMINDER in str(asked))
            assert sent.messages[-1]["role"] == asked.messages[-1]["role"]

    asyncio.run(play())
