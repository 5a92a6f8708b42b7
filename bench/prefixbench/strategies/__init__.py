"""Context strategies, chosen by name."""

import json
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefixbench.core.errors import UserError, unknown
from prefixbench.core.messages import Json
from prefixbench.strategies.base import Host, Pipeline, Strategy
from prefixbench.strategies.options import checked_options, option_types

__all__ = ["COMBINATIONS", "STRATEGIES", "Host", "Strategy", "StrategySpec", "make_strategy", "with_option"]

Entry = str | dict[str, Json | None]  # an item of a config's `strategies`

# Where each strategy is, inside this package. A module is imported only when one of its strategies is named.
STRATEGIES = {
    "as_recorded": "as_recorded:AsRecorded",
    "correct": "six_modes:Correct",
    "dynamic_system": "six_modes:DynamicSystem",
    "shuffled_tools": "six_modes:ShuffledTools",
    "dynamic_profile": "six_modes:DynamicProfile",
    "sliding_window": "six_modes:SlidingWindow",
    "text_format": "six_modes:TextFormat",
    "stabilize": "stabilize:Stabilize",
    "reduce": "reduce:Reduce",
    "evict": "evict:Evict",
    "keep_last_n": "baselines:KeepLastN",
    "summary": "baselines:Summary",
    "warm_compaction": "warm_compaction:WarmCompaction",
    "warm_bypassed": "warm_compaction:WarmBypassed",
    "warm_wrong_slot": "warm_compaction:WarmWrongSlot",
    "cold_compaction": "cold_compaction:ColdCompaction",
    "lcm_compaction": "cold_compaction:LcmCompaction",
    "idle_compaction": "idle_compaction:IdleCompaction",
    "log_values": "stabilize:LogValues",
    "repair": "repair:Repair",
    "prewarm": "prewarm:Prewarm",
}
COMBINATIONS = {
    "tokenpilot": ("reduce", "evict", "stabilize"),
    "keepwarm": ("reduce", "idle_compaction", "log_values", "repair", "prewarm"),
}


class Part(NamedTuple):
    """One of the strategies in `a+b`, with the options that it takes."""

    strategy: type[Strategy]
    options: Json


@dataclass(frozen=True)
class StrategySpec:
    """A validated `a+b` with its options. Each option goes to every part that has it."""

    name: str
    label: str
    parts: tuple[Part, ...]

    @classmethod
    def parse(cls, entry: Entry) -> "StrategySpec":
        name, options = _unpack(entry)
        label = options.pop("label", None)
        classes = [_strategy_class(part) for part in _part_names(name)]
        known = [option for strategy in classes for option in option_types(strategy)]
        for option in options:
            if option not in known:
                raise unknown(f"option of {name}", option, known)
        parts = tuple(Part(strategy, checked_options(name, strategy, options)) for strategy in classes)
        return cls(name, str(label or _default_label(name, options)), parts)

    def build(self) -> Strategy:
        built = [part.strategy(**part.options) for part in self.parts if not part.strategy.wraps_others]
        for part in self.parts:
            if part.strategy.wraps_others:
                return part.strategy(*built)
        return Pipeline(*built) if len(built) > 1 else built[0]


def make_strategy(name: str, **options: Any) -> Strategy:
    """A fresh strategy for one conversation, such as `make_strategy("sliding_window", messages=4)`."""
    return StrategySpec.parse({name: options}).build()


def with_option(entries: Sequence[Entry], key: str, value: Any) -> list[Entry]:
    """Sets `OPTION` on each strategy that has it, or `NAME.OPTION` on those with that part. Labels stay."""
    target, _, option = key.rpartition(".")
    changed: list[Entry] = []
    known: list[str] = []
    for entry in entries:
        name, options = _unpack(entry)
        accepted: list[str] = []
        for given in name.split("+"):
            for part in _part_names(given):
                if target in ("", given, part):
                    accepted += option_types(_strategy_class(part))
        known += accepted
        label = StrategySpec.parse(entry).label
        changed.append({name: {**options, option: value, "label": label}} if option in accepted else entry)
    if option not in known:
        raise unknown(f"option of {target or 'the listed strategies'}", option, dict.fromkeys(known))
    return changed


def _unpack(entry: Entry) -> tuple[str, Json]:
    if not isinstance(entry, str) and len(entry) != 1:
        raise UserError(f"A strategy has one name, but this has {list(entry)}: indent the options under it.")
    name, options = (entry, None) if isinstance(entry, str) else next(iter(entry.items()))
    parts = (part.strip() for part in name.split("+"))
    return "+".join(part if "." in part else part.lower() for part in parts), dict(options or {})


def _default_label(name: str, options: Json) -> str:
    shown = []
    for option, value in options.items():
        shown.append(f"{option}={value if isinstance(value, str) else json.dumps(value)}")
    return f"{name}({','.join(shown)})" if shown else name


def _part_names(name: str) -> list[str]:
    return [part for given in name.split("+") for part in COMBINATIONS.get(given, [given])]


def _strategy_class(name: str) -> type[Strategy]:
    if name in STRATEGIES:
        ours: type[Strategy] = pkgutil.resolve_name(f"{__name__}.{STRATEGIES[name]}")
        return ours
    if "." not in name:
        raise unknown("strategy", name, [*STRATEGIES, *COMBINATIONS])
    if "" not in sys.path:
        sys.path.append("")  # a console script does not search the working directory
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the strategy '{name}': {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise UserError(f"'{name}' is not a strategy: derive it from prefixbench.Strategy.")
    return found
