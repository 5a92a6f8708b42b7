"""A model that says what a script tells it to, in all three APIs, with the token counts of a real llama.cpp."""

import itertools
import json
import threading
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


def named_events(*events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def chat_stream(answer, usage, number):
    delta = {"role": "assistant", "content": answer.text}
    if answer.tool:
        function = {"name": answer.tool, "arguments": json.dumps(answer.arguments)}
        delta["tool_calls"] = [{"index": 0, "id": f"call_{number}", "type": "function", "function": function}]
    chunks = [
        {"choices": [{"index": 0, "delta": delta}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if answer.tool else "stop"}]},
        {"choices": [], "usage": usage},
    ]
    return [*(f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks), b"data: [DONE]\n\n"]


def responses_stream(answer, usage, number):
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    items = [{"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}]
    if answer.tool:
        call = {"call_id": f"call_{number}", "name": answer.tool, "arguments": json.dumps(answer.arguments)}
        items.append({"type": "function_call", "id": f"fc_{number}", **call})
    response = {"id": f"resp_{number}", "status": "completed", "output": items, "usage": usage}
    return named_events(
        {"type": "response.created", "response": {"id": response["id"]}},
        *({"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)),
        {"type": "response.completed", "response": response},
    )


def messages_stream(answer, usage, number):
    blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": answer.text})]
    if answer.tool:
        start = {"type": "tool_use", "id": f"call_{number}", "name": answer.tool, "input": {}}
        blocks.append((start, {"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}))
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, (start, delta) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if answer.tool else "end_turn"}
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": usage["output_tokens"]}})
    return named_events(*events, {"type": "message_stop"})


STREAMS = {"chat": chat_stream, "responses": responses_stream, "messages": messages_stream}


class ScriptedModel(ThreadingHTTPServer):
    """Streams `script(body)`, an Answer. Each body first goes to llama.cpp for one token, which gives the usage."""

    def __init__(self, llamacpp_url, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.llamacpp_url, self.script = llamacpp_url, script
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.usages = []  # as llama.cpp gave them
        self.numbers = itertools.count()
        threading.Thread(target=self.serve_forever, daemon=True).start()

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
        self.wfile.write(data)

    def do_GET(self):
        self.answer(*self.ask_llamacpp())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = api_at(urlsplit(self.path).path)
        if api is None:
            return self.answer(404, b"{}")
        prompt = {key: value for key, value in body.items() if key not in ("stream_options", "max_completion_tokens")}
        status, data = self.ask_llamacpp(prompt | {"stream": False, OUTPUT_LIMITS[api]: 1})
        if status != 200:
            return self.answer(status, data)
        usage = json.loads(data)["usage"]
        self.server.usages.append(usage)
        events = STREAMS[api](self.server.script(body), usage, next(self.server.numbers))
        return self.answer(200, b"".join(events), "text/event-stream")
