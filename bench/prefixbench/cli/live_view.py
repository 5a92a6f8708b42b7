"""What `prefixbench agent` asks and prints in the terminal."""

import sys

from prefixbench.core.console import say, stderr
from prefixbench.core.errors import UserError
from prefixbench.core.messages import as_message, text_of
from prefixbench.report.table import plain, terminal
from prefixbench.results.lines import Line, Record, Trajectory

SIX_MODES = ["correct", "dynamic_system", "shuffled_tools", "dynamic_profile", "sliding_window", "text_format"]


def chosen_strategies(mode: str | None, compare: bool) -> list[str]:
    if mode and compare:
        raise UserError("Give --mode or --compare, not both.")
    if mode or compare:
        return [mode] if mode else SIX_MODES
    if not sys.stdin.isatty():
        raise UserError("There is no terminal for a menu: give --mode STRATEGY or --compare.")
    menu = {str(number): [name] for number, name in enumerate(SIX_MODES, 1)} | {"7": SIX_MODES, "0": []}
    for key, names in menu.items():
        say(f"  {key}  {names[0] if len(names) == 1 else 'compare all six' if names else 'exit'}")
    try:
        while (choice := stderr.input("Choose 0 to 7: ").strip()) not in menu:
            pass
    except EOFError:
        return []
    return menu[choice]


def show(line: Line) -> None:
    if isinstance(line, Record):
        prompt, cached = ("unknown" if n is None else f"{n:,}" for n in (line.prompt_tokens, line.cached_tokens))
        ttft = "unknown" if line.ttft_s is None else f"{line.ttft_s:.3f} s"
        name = f"iteration {line.turn + 1}" if line.kind == "turn" else line.kind
        stderr.print(plain(f"  {name}: {line.error or f'TTFT {ttft}, prompt {prompt}, cached {cached}'}"))
    elif isinstance(line, Trajectory):
        last = as_message(line.trajectory[-1])
        answered = last["role"] == "assistant" and not last.get("tool_calls")
        terminal().print(plain(f"{line.arm}: {text_of(last) if answered else '(it stopped with no answer)'}\n"))
