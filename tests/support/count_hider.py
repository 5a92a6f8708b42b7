"""Stands before a real server on loopback, and takes the cached counts out of its answers."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COUNT_FIELDS = {"timings", "__verbose", "prompt_tokens_details", "input_tokens_details", "cache_read_input_tokens"}


def _without_counts(line):
    if not line.startswith(b"data: {"):
        return line
    event = json.loads(line[6:], object_hook=lambda fields: {k: v for k, v in fields.items() if k not in COUNT_FIELDS})
    return f"data: {json.dumps(event)}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = http.client.HTTPConnection(self.server.upstream)
        with contextlib.closing(upstream), contextlib.suppress(OSError):
            upstream.request(self.command, self.path, body, {"Content-Type": "application/json"})
            answer = upstream.getresponse()
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.headers.get("Content-Type", ""))
            self.end_headers()
            for line in answer:
                self.wfile.write(_without_counts(line))

    do_GET = do_POST = relay


@contextlib.contextmanager
def counts_hidden(url):
    """Gives the URL at which the server reports no cached tokens."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as relay:
        relay.upstream = urlsplit(url).netloc
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()
