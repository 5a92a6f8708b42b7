"""A proxy in a thread of the test's process, and small agents on the official clients."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, contextmanager

import anthropic
import openai

from prefixbench.core.messages import user
from prefixbench.proxy.server import proxying
from prefixbench.strategies import StrategySpec

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@contextmanager
def proxied(url, strategy, **options):
    """Gives a running proxy, with what it has told of so far in `outcomes` and `notes`."""
    if not isinstance(strategy, StrategySpec):
        strategy = StrategySpec.parse(strategy)
    loop, stack, outcomes, notes = asyncio.new_event_loop(), AsyncExitStack(), [], []
    manager = proxying(url, strategy, on_outcome=outcomes.append, on_note=notes.append, **options)
    proxy = loop.run_until_complete(stack.enter_async_context(manager))
    proxy.outcomes, proxy.notes = outcomes, notes
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield proxy
    finally:
        try:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Agent:
    """Keeps a history as its client library returns it. After `ask`, it has the reply's text, calls and size."""

    def __init__(self, root, stream, system="Be brief."):
        self.stream, self.system, self.history = stream, system, []
        self.client = self.connect(root)

    def connect(self, root):
        return openai.OpenAI(base_url=f"{root}/v1", api_key="s3cret", max_retries=0)

    def say(self, text):
        self.history.append(user(text))
        self.ask()


class ChatAgent(Agent):
    def ask(self):
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        messages = [{"role": "system", "content": self.system}, *self.history]
        body = {"model": "weightless", "messages": messages, "tools": tools, "max_tokens": 3}
        if self.stream:
            with self.client.chat.completions.stream(**body, stream_options={"include_usage": True}) as events:
                events.until_done()
                answer = events.current_completion_snapshot
        else:
            answer = self.client.chat.completions.create(**body)
        message = answer.choices[0].message
        self.history.append(message.model_dump())
        for call in self.history[-1]["tool_calls"] or ():  # as JavaScript agents spell them
            call["function"]["arguments"] = call["function"]["arguments"].replace('": ', '":')
        self.calls = [(call.id, call.function.name) for call in message.tool_calls or ()]
        self.text, self.prompt_tokens = message.content, answer.usage.prompt_tokens

    def give(self, result):
        self.history.append({"role": "tool", "tool_call_id": self.calls[0][0], "content": result})
        self.ask()


class ResponsesAgent(Agent):
    def ask(self):
        tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
        body = {"model": "weightless", "instructions": self.system, "input": self.history, "tools": tools}
        answer = self.client.responses.create(**body, max_output_tokens=3, stream=self.stream)
        if self.stream:
            events = list(answer)
            answer = events[-1].response
            added = [event for event in events if event.type == "response.output_item.added"]
            assert [event.item.type for event in added] == [item.type for item in answer.output]
            assert all(getattr(event, "output_index", None) in (None, place) for place, event in enumerate(added))
            assert sum(event.type == "response.created" for event in events) == 1
        self.history += [item.model_dump(exclude_none=True) for item in answer.output]
        self.calls = [(item.call_id, item.name) for item in answer.output if item.type == "function_call"]
        self.text, self.prompt_tokens = answer.output_text, answer.usage.input_tokens

    def give(self, result):
        self.history.append({"type": "function_call_output", "call_id": self.calls[0][0], "output": result})
        self.ask()


class MessagesAgent(Agent):
    def connect(self, root):
        return anthropic.Anthropic(base_url=root, api_key="s3cret", max_retries=0)

    def ask(self):
        tools = [{"name": "read", "input_schema": SCHEMA}]
        body = {"model": "weightless", "system": self.system, "messages": self.history, "tools": tools, "max_tokens": 3}
        if self.stream:
            with self.client.messages.stream(**body) as events:
                answer = events.get_final_message()
        else:
            answer = self.client.messages.create(**body)
        blocks = json.loads(answer.model_dump_json(exclude_none=True))["content"]
        self.history.append({"role": "assistant", "content": blocks})
        self.calls = [(block["id"], block["name"]) for block in blocks if block["type"] == "tool_use"]
        self.text = "".join(block.get("text", "") for block in blocks)
        self.prompt_tokens = answer.usage.input_tokens + answer.usage.cache_read_input_tokens

    def give(self, result):
        block = {"type": "tool_result", "tool_use_id": self.calls[0][0], "content": result}
        self.history.append({"role": "user", "content": [block]})
        self.ask()


AGENT_OF_API = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent}
