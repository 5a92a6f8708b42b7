"""A model that says what a script tells it to, in all three APIs, with the token counts of a real llama.cpp."""

import itertools
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from prefixbench.wire.apis import api_at

OUTPUT_LIMITS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}


@dataclass(frozen=True)
class Answer:
    text: str
    tool: str | None = None
    arguments: dict | None = None
    more_calls: tuple = ()  # each a tool and its arguments

    def calls(self, number):
        """Gives the id, name and arguments of each call."""
        calls = [(self.tool, self.arguments), *self.more_calls] if self.tool else []
        return [(f"call_{number:08}_{place:04}", *call) for place, call in enumerate(calls)]


def named_events(*events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def tool_names(body):
    return [tool.get("function", tool).get("name") for tool in body.get("tools") or ()]


def in_halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat_whole(answer, usage, number):
    message = {"role": "assistant", "content": answer.text}
    if answer.tool:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for call_id, name, arguments in answer.calls(number)
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if answer.tool else "stop"}
    return {"id": f"chat_{number}", "object": "chat.completion", "choices": [choice], "usage": usage}


def chat_stream(whole):
    (choice,) = whole["choices"]
    deltas = [{"role": "assistant", "content": choice["message"]["content"]}]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {"name": call["function"]["name"]}}]})
        for half in in_halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    chunks = [
        *({"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": whole["usage"]},
    ]
    head = {"id": whole["id"], "object": "chat.completion.chunk"}
    return [*(f"data: {json.dumps(head | chunk)}\n\n".encode() for chunk in chunks), b"data: [DONE]\n\n"]


def responses_whole(answer, usage, number):
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    items = [{"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}]
    for call_id, name, arguments in answer.calls(number):
        call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        items.append({"type": "function_call", "id": f"fc_{call_id}", **call})
    return {"id": f"resp_{number}", "status": "completed", "output": items, "usage": usage}


def responses_stream(whole):
    events = [{"type": "response.created", "response": {"id": whole["id"], "output": []}}]
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            (part,) = item["content"]
            place["content_index"] = 0
            events.append({"type": "response.output_item.added", **place, "item": item | {"content": []}})
            events.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
            events.append({"type": "response.output_text.delta", **place, "delta": part["text"]})
        else:
            events.append({"type": "response.output_item.added", **place, "item": item | {"arguments": ""}})
            events.append({"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    return named_events(*events, {"type": "response.completed", "response": whole})


def messages_whole(answer, usage, number):
    uses = [{"type": "tool_use", "id": key, "name": name, "input": given} for key, name, given in answer.calls(number)]
    content = [{"type": "text", "text": answer.text}, *uses]
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant"}
    return head | {"content": content, "stop_reason": "tool_use" if uses else "end_turn", "usage": usage}


def messages_stream(whole):
    events = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": whole["usage"]["output_tokens"]}
    events.append({"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage})
    return named_events(*events, {"type": "message_stop"})


WHOLES = {"chat": chat_whole, "responses": responses_whole, "messages": messages_whole}
STREAMS = {"chat": chat_stream, "responses": responses_stream, "messages": messages_stream}


class ScriptedModel(ThreadingHTTPServer):
    """Says `script(body)`, an Answer. Each body first goes to llama.cpp for two tokens, which gives the usage."""

    def __init__(self, llamacpp_url, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.llamacpp_url, self.script = llamacpp_url, script
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.usages = []  # as llama.cpp gave them
        self.numbers = itertools.count()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def ask_llamacpp(self, body=None):
        data = None if body is None else json.dumps(body).encode()
        url = self.server.llamacpp_url + urlsplit(self.path).path
        try:
            with urlopen(Request(url, data, {"Content-Type": "application/json"})) as response:
                return response.status, response.read()
        except HTTPError as error:
            return error.code, error.read()

    def answer(self, status, data, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        with suppress(ConnectionError):  # a side request that gave way
            self.wfile.write(data)

    def do_GET(self):
        self.answer(*self.ask_llamacpp())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = api_at(urlsplit(self.path).path)
        if api is None:
            return self.answer(404, b"{}")
        self.server.bodies.append(body)
        prompt = {key: value for key, value in body.items() if key not in ("stream_options", "max_completion_tokens")}
        status, data = self.ask_llamacpp(prompt | {"stream": False, OUTPUT_LIMITS[api]: 2})
        if status != 200:
            return self.answer(status, data)
        usage = json.loads(data)["usage"]
        self.server.usages.append(usage)
        whole = WHOLES[api](self.server.script(body), usage, next(self.server.numbers))
        if not body.get("stream"):
            return self.answer(200, json.dumps(whole).encode())
        return self.answer(200, b"".join(STREAMS[api](whole)), "text/event-stream")
