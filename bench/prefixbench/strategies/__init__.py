"""Context strategies, chosen by name."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from prefixbench.core.errors import UserError, unknown
from prefixbench.core.messages import Json
from prefixbench.strategies import six_modes
from prefixbench.strategies.base import AsRecorded, Host, Pipeline, Strategy
from prefixbench.strategies.baselines import KeepLastN, Summary
from prefixbench.strategies.cold_compaction import ColdCompaction, LcmCompaction
from prefixbench.strategies.evict import Evict
from prefixbench.strategies.idle_compaction import IdleCompaction
from prefixbench.strategies.prewarm import Prewarm
from prefixbench.strategies.reduce import Reduce
from prefixbench.strategies.stabilize import Stabilize
from prefixbench.strategies.warm_compaction import WarmCompaction

__all__ = ["COMBINATIONS", "STRATEGIES", "Host", "Strategy", "StrategySpec", "make_strategy", "with_option"]

Factory = Callable[..., Strategy]
Entry = str | dict[str, Json | None]  # an item of a config's `strategies`

STRATEGIES: dict[str, Factory] = {
    "as_recorded": AsRecorded,
    "correct": six_modes.Correct,
    "dynamic_system": six_modes.DynamicSystem,
    "shuffled_tools": six_modes.ShuffledTools,
    "dynamic_profile": six_modes.DynamicProfile,
    "sliding_window": six_modes.SlidingWindow,
    "text_format": six_modes.TextFormat,
    "stabilize": Stabilize,
    "reduce": Reduce,
    "evict": Evict,
    "keep_last_n": KeepLastN,
    "summary": Summary,
    "warm_compaction": WarmCompaction,
    "warm_bypassed": partial(WarmCompaction, cache="bypass"),
    "warm_wrong_slot": partial(WarmCompaction, cache="wrong_slot"),
    "cold_compaction": ColdCompaction,
    "lcm_compaction": LcmCompaction,
    "idle_compaction": IdleCompaction,
    "log_values": partial(Stabilize, values_at="log"),
    "prewarm": Prewarm,
}
COMBINATIONS = {
    "tokenpilot": ("reduce", "evict", "stabilize"),
    "keepwarm": ("reduce", "idle_compaction", "log_values", "prewarm"),
}


@dataclass(frozen=True)
class StrategySpec:
    """A validated `a+b` with its options. Each option goes to every part that has it."""

    name: str
    label: str
    parts: tuple[tuple[Factory, Json], ...]

    @classmethod
    def parse(cls, entry: Entry) -> "StrategySpec":
        name, options = _unpack(entry)
        label = options.pop("label", None)
        factories = [_factory(part) for part in _parts(name)]
        known = [option for factory in factories for option in _parameters(factory)]
        for option in options:
            if option not in known:
                raise unknown(f"option of {name}", option, known)
        shown = ",".join(f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in options.items())
        parts = tuple((factory, _checked(name, factory, options)) for factory in factories)
        return cls(name, str(label or (f"{name}({shown})" if shown else name)), parts)

    def build(self) -> Strategy:
        parts = [factory(**options) for factory, options in self.parts if factory is not Prewarm]
        if len(parts) < len(self.parts):  # wherever it is named, it rehearses all the others
            return Prewarm(*parts)
        return Pipeline(*parts) if len(parts) > 1 else parts[0]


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
        parts = [part for given in name.split("+") for part in _parts(given) if target in ("", given, part)]
        accepted = [parameter for part in parts for parameter in _parameters(_factory(part))]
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


def _parts(name: str) -> list[str]:
    return [part for given in name.split("+") for part in COMBINATIONS.get(given, [given])]


def _factory(name: str) -> Factory:
    if name in STRATEGIES:
        return STRATEGIES[name]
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


def _parameters(factory: Factory) -> dict[str, inspect.Parameter]:
    found = inspect.signature(factory, eval_str=True).parameters
    return {name: each for name, each in found.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _checked(name: str, factory: Factory, options: Json) -> Json:
    checked = {}
    for option, parameter in _parameters(factory).items():
        if option in options:
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            try:
                checked[option] = TypeAdapter(annotation).validate_python(options[option])
            except ValidationError as error:
                raise UserError(f"In option '{option}' of {name}: {error.errors()[0]['msg']}.") from None
        elif parameter.default is parameter.empty:
            raise UserError(f"The strategy {name} needs the option '{option}'.")
    return checked
