"""An OpenAI-style server whose tokens are pairs of characters."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices, **fields})}\n\n".encode()


DONE = b"data: [DONE]\n\n"


class FakeServer:
    def __init__(
        self, counts="always", salt=True, tools=True, cut_to=None, key=None, script=None, pages=None, inflate=None
    ):
        """`script(body, number)` may give bytes to send and seconds to sleep, in place of the usual reply."""
        self.__dict__.update(locals())
        self.bodies, self.paths, self.prompts = [], [], []
        self.hung_up = False
        self.closing = threading.Event()
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.http.fake = self
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closing.set()
        self.http.shutdown()
        self.http.server_close()

    def usual_reply(self, body):
        text = json.dumps([body.get("tools") if self.tools else None, body["messages"]])
        salt = body.get("cache_salt") if self.salt else None
        shared = max((len(os.path.commonprefix([text, old])) for s, old in self.prompts if s == salt), default=0)
        self.prompts.append((salt, text))
        cached = shared // 32 * 16 + (self.inflate(body) if self.inflate else 0)
        usage = {"prompt_tokens": min(len(text) // 2, self.cut_to or len(text)), "completion_tokens": 1}
        if self.counts == "always" or (self.counts == "on a hit" and cached > 48):
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return [event({"role": "assistant"}), event({"content": "ok"}, "length"), event(usage=usage), DONE]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, steps):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if self.command == "POST" else "application/json")
        self.end_headers()
        try:
            for step in steps:
                if isinstance(step, bytes):
                    self.wfile.write(step)
                elif self.server.fake.closing.wait(step):
                    return
        except OSError:
            self.server.fake.hung_up = True

    def do_GET(self):
        fake = self.server.fake
        fake.paths.append(self.path)
        pages = {"/v1/models": b'{"data": [{"id": "fake"}]}', **(fake.pages or {})}
        page = pages.get(self.path)
        self.answer(200 if page else 404, [page() if callable(page) else page or b"{}"])

    def do_POST(self):
        fake = self.server.fake
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self.do_GET()
        given = self.headers.get("Authorization")
        if fake.key and given != f"Bearer {fake.key}":
            return self.answer(401, [json.dumps({"error": {"message": f"bad key: {given}"}}).encode()])
        fake.bodies.append(body)
        steps = fake.script and fake.script(body, len(fake.bodies))
        status, steps = steps if isinstance(steps, tuple) else (200, steps or fake.usual_reply(body))
        return self.answer(status, steps)


def is_turn(body):
    """Whether this is a request of a generated workload, not a probe."""
    return len(body.get("tools", ())) >= 3
