"""Tool outputs of six kinds. Each has useful lines, noise, and one detail among the useful lines."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prefixbench.core.messages import Json, function_tool
from prefixbench.core.writer import ERRORS, Writer, endless, take
from prefixbench.workloads.file_agent import TOOLS as FILE_TOOLS

TOOLS = (
    *FILE_TOOLS,
    function_tool("shell", "Run a command.", {"command": {"type": "string"}}, ["command"]),
    function_tool("fetch", "Download a URL.", {"url": {"type": "string"}}, ["url"]),
)
Line = Callable[[Writer, list[str]], str]  # from a writer and the files of this output


@dataclass(frozen=True)
class Category:
    request: str
    call: Callable[[Writer, str], tuple[str, Json]]
    useful: Line
    noise: Line
    detail: Callable[[str, str], str]  # from a useful line and the detail's text
    join: Callable[[list[str], list[str]], str] = lambda lines, _: "\n".join(lines)

    def output(self, writer: Writer, tokens: int, noise: float, detail: str) -> str:
        files = [writer.path() for _ in range(1 + tokens // 250)]

        def lines(make: Line, share: float) -> list[str]:
            made: Iterator[str] = endless(lambda: make(writer, files))
            return take(made, round(tokens * share)) if share else []

        useful = lines(self.useful, 1 - noise)
        useful[0] = self.detail(useful[0], detail)
        mixed = useful + lines(self.noise, noise)
        writer.shuffle(mixed)
        return self.join(mixed, files)


def _log_line(level: str, writer: Writer, text: str) -> str:
    return f"{level} {writer.noun()}.{writer.verb()} {text}"


def _stamped(lines: list[str], _: list[str]) -> str:
    return "\n".join(f"09:{second // 60 % 60:02}:{second % 60:02} {line}" for second, line in enumerate(lines))


def _markup(writer: Writer, _: list[str]) -> str:
    a, b = writer.noun(), writer.noun()
    return writer.choice(
        (
            f'<script>track("{a}", {{id: "{writer.hex(6)}", {b}: true}})</script>',
            f"<style>.{a}-{b} {{margin: {writer.randint(0, 24)}px; color: #{writer.hex(6)}}}</style>",
            f'<a class="nav nav-{a}" data-id="{writer.hex(4)}" href="/{a}/{b}">{b}</a>',
            f"<!-- {a} {b} partial, cached -->",
        )
    )


def _record(writer: Writer, state: str) -> str:
    return f'  {{"id": "{writer.hex(4)}", "{writer.noun()}": "{writer.function()}", "state": "{state}"}}'


def _statement(writer: Writer) -> str:
    return writer.statement().split("\n")[0]


def _hunks(lines: list[str], files: list[str]) -> str:
    size = math.ceil(len(lines) / len(files))
    parts = [(file, lines[number * size : (number + 1) * size]) for number, file in enumerate(files)]
    return "\n".join(f"--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n" + "\n".join(part) for file, part in parts if part)


CATEGORIES = {
    "logs": Category(
        "Find out why {subject} failed last night.",
        lambda w, path: ("shell", {"command": f"journalctl -u {w.noun()} --since -{w.randint(2, 48)}h"}),
        lambda w, _: _log_line("ERROR", w, f"{w.choice(ERRORS)}: {w.state()} {w.noun()}"),
        lambda w, _: _log_line("INFO", w, f"{w.noun()}={w.hex(4)} took {w.randint(1, 900)}ms"),
        lambda line, detail: f"{line}, {detail}",
        _stamped,
    ),
    "web": Category(
        "Look up what the handbook says about {subject}.",
        lambda w, path: ("fetch", {"url": f"https://docs.example.com/{w.noun()}/{w.function()}"}),
        lambda w, _: f"<p>{w.sentence()}</p>",
        _markup,
        lambda line, detail: line.replace("</p>", f" See {detail}.</p>"),
        lambda lines, _: "\n".join(["<html><body>", *lines, "</body></html>"]),
    ),
    "data": Category(
        "List the records that {subject} left in a bad state.",
        lambda w, path: ("fetch", {"url": f"https://api.example.com/{w.noun()}s?page={w.randint(1, 99)}"}),
        lambda w, _: _record(w, "failed"),
        lambda w, _: _record(w, "valid"),
        lambda line, detail: f'{line[:-1]}, "note": "{detail}"}}',
        lambda lines, _: "[\n" + ",\n".join(lines) + "\n]",
    ),
    "search": Category(
        "Find the places that depend on {subject}.",
        lambda w, path: ("grep", {"pattern": w.function(), "directory": "."}),
        lambda w, files: f"{w.choice(files)}:{w.randint(1, 400)}: {w.signature()}",
        lambda w, files: f"{w.choice(files)}:{w.randint(1, 400)}: {w.call_site(w.function())}",
        lambda line, detail: f"{line}  # {detail}",
        lambda lines, _: "\n".join(sorted(lines, key=lambda line: (line.split(":")[0], int(line.split(":")[1])))),
    ),
    "review": Category(
        "Review the pending change to {subject}.",
        lambda w, path: ("shell", {"command": f"git show {w.hex(7)}"}),
        lambda w, _: f"{w.choice('+-')}    {_statement(w)}",
        lambda w, _: f"     {_statement(w)}",
        lambda line, detail: f"{line}  # {detail}",
        _hunks,
    ),
    "code": Category(
        "Explain how {subject} works.",
        lambda w, path: ("read_file", {"file_path": path}),
        lambda w, _: w.signature(),
        lambda w, _: f"    {_statement(w)}",
        lambda line, detail: f"{line}\n    # {detail}",
    ),
}
