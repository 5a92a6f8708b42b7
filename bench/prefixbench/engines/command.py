"""A server's command line."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)


def flags(**options: object) -> list[str]:
    """`a_b=1` gives `--a-b 1`, True gives the bare flag, and None or False nothing."""
    argv = []
    for name, value in options.items():
        if value is None or value is False:
            continue
        argv.append(f"--{name.replace('_', '-')}")
        if value is not True:
            argv.append(str(value))
    return argv
