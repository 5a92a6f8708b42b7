"""Refreshes tests/support/captured from real servers: python tests/support/capture.py ENGINE..."""

import json
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

from helpers import launched, server_settings
from prefixbench.core.messages import user
from prefixbench.core.requests import Request
from prefixbench.core.scrubbing import scrubbed
from prefixbench.core.writer import Writer

REQUEST = Request([user(Writer("captured").prose(300))], max_tokens=3)
SERVER_INFO = ("version", "page_size", "max_total_num_tokens", "max_running_requests", "disable_radix_cache", "dtype")


def capture(engine):
    log = Path(tempfile.mkdtemp()) / "log"
    with launched(log, **server_settings(engine)) as (server, wait):

        def metrics():
            time.sleep(1)
            names = (*server.facts.counters.values(), "vllm:cache_config_info")
            page = wait(server.client.call("/metrics")) or ""
            return "".join(line for line in page.splitlines(True) if line.startswith(names))

        captured = {"before": metrics(), "streams": [], "logs": []}
        for request in (
            REQUEST,
            Request([*REQUEST.messages, {"role": "assistant", "content": "Yes."}, user("Why?")], max_tokens=3),
        ):
            start, body = len(log.read_text()), json.dumps(server.body(request)).encode()
            post = HttpRequest(f"{server.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
            captured["streams"].append(urlopen(post).read().decode())
            captured["after"] = metrics()
            captured["logs"].append(log.read_text()[start:] if engine == "llama-cpp-python" else "")
        pages = {path: wait(server.client.json(path)) for path in ("/v1/models", "/version")}
        info = wait(server.client.json("/server_info")) if engine == "sglang" else {}
        captured["pages"] = pages | {"/server_info": {key: info[key] for key in SERVER_INFO if key in info}}
    if engine == "mlx":
        del captured["pages"]  # it lists every model that the machine has
    (Path(__file__).parent / "captured" / f"{engine}.json").write_text(scrubbed(json.dumps(captured, indent=1)) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        capture(name)
