"""`python3 examples/clock_agent.py BASE_URL`: a tiny agent with a common fault, a clock in its system prompt.

It shows the model four pages of the manual, and asks about each. Use it to try `record` and `proxy`.
"""

import json
import sys
from datetime import datetime
from pathlib import Path
from urllib.request import Request, urlopen

PAGES = ["glossary.md", "record.md", "repair.md", "simulate.md"]
PAGE_CHARS = 1500


def ask(base_url: str, messages: list[dict[str, str]]) -> str:
    body = {"messages": messages, "max_tokens": 24, "stream": True, "stream_options": {"include_usage": True}}
    request = Request(f"{base_url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    reply = ""
    with urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                    reply += choice["delta"].get("content") or ""
    return reply


def main(base_url: str) -> None:
    history = []
    for name in PAGES:
        page = (Path(__file__).parents[1] / "docs" / name).read_text(encoding="utf-8")[:PAGE_CHARS]
        history.append({"role": "user", "content": f"{page}\n\nSay in one sentence what this page is about."})
        system = {"role": "system", "content": f"You explain manuals.\nCurrent time: {datetime.now():%H:%M:%S.%f}"}
        history.append({"role": "assistant", "content": ask(base_url, [system, *history])})
        print(f"{name}: {history[-1]['content']!r}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Give the base URL, such as http://127.0.0.1:8001/v1")
    main(sys.argv[1].rstrip("/"))
