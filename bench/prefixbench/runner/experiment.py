"""From a config file and its overrides to a validated list of arms."""

import copy
import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prefixbench.config.load import LoadConfig
from prefixbench.config.server import ServerConfig
from prefixbench.config.yaml_text import MAX_CONFIG_DEPTH, parse_yaml
from prefixbench.core import hardware
from prefixbench.core.errors import UserError, unknown
from prefixbench.core.messages import Json
from prefixbench.core.scrubbing import HIDDEN, scrubbed
from prefixbench.results.redaction import without_keys
from prefixbench.runner.config import Config
from prefixbench.runner.limits import check_sizes
from prefixbench.strategies import StrategySpec, with_option
from prefixbench.workloads import Workload

MAX_CONFIG_BYTES = 1 << 20
MAX_ARMS = 10_000


@dataclass(frozen=True)
class Arm:
    """One server setting × workload × strategy × load."""

    name: str
    server: ServerConfig
    workload: Workload
    strategy: StrategySpec
    load: LoadConfig
    point: Json  # its case, and the swept keys with their values here, keys hidden
    scripted_summary_tokens: int | None
    ask_facts: bool
    ledger: bool = True


@dataclass(frozen=True)
class Experiment:
    name: str
    config: Config
    arms: list[Arm]


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_experiment(source: str | Path | Json, overrides: Mapping[str, Any] | None = None) -> Experiment:
    """`source` is a file, the name of a shipped config or a dict. `overrides` has dotted keys."""
    name, raw = ("run", source) if isinstance(source, dict) else _read(source)
    overrides = overrides or {}
    # Which strategy has an option is known only within a case.
    general = {key: value for key, value in overrides.items() if not key.startswith("strategies.")}
    config = _validate(_with(raw, general))
    if config.on_accelerator and not config.server.url and (config.server.device or hardware.device()) != "cpu":
        raw = _with(raw, config.on_accelerator)
    raw = {**_with(raw, general), "on_accelerator": {}}
    config = _validate(raw)
    arms: dict[str, Arm] = {}
    for case, changes in config.cases.items() or [(None, {})]:
        if "repeats" in changes:
            raise UserError("'repeats' is the same for all cases: set it once, at the top.")
        for arm in _arms(case, _with(_with({**raw, "cases": {}}, changes), _for_case(overrides)), overrides):
            if arm.name in arms:
                raise UserError(f"Two arms are called '{arm.name}': remove one, or give it a `label` option.")
            if len(arms) >= MAX_ARMS:
                raise UserError(f"The sweep has more than {MAX_ARMS:,} arms: split it.")
            arms[arm.name] = arm
    check_sizes((arm.workload for arm in arms.values()), config.repeats)
    return Experiment(name, config if config.cases else _validate(_with(raw, overrides)), list(arms.values()))


def _for_case(overrides: Mapping[str, Any]) -> Json:
    return {key: value for key, value in overrides.items() if key.split(".")[0] != "cases"}


def _arms(case: str | None, raw: Json, fixed: Collection[str]) -> Iterator[Arm]:
    # A value given for this run ends the sweep over its key, which would otherwise overrule it.
    sweep = {key: values for key, values in _validate(raw).sweep.items() if key not in fixed}
    if "repeats" in sweep:
        raise UserError("'repeats' cannot be swept: set it once.")
    if math.prod(map(len, sweep.values())) > MAX_ARMS:
        raise UserError(f"The sweep has more than {MAX_ARMS:,} arms: split it.")
    endings = [key.rsplit(".", 1)[-1] for key in sweep]
    shown = endings if len(set(endings)) == len(endings) else list(sweep)
    public_sweep = [_public_values(key, values) for key, values in sweep.items()]
    for values, public in zip(itertools.product(*sweep.values()), itertools.product(*public_sweep), strict=True):
        config = _validate(_with({**raw, "sweep": {}}, dict(zip(sweep, values, strict=True))))
        point = dict(zip(sweep, public, strict=True))
        suffix = "".join(f" {key}={_brief(value)}" for key, value in zip(shown, public, strict=True))
        for strategy in map(StrategySpec.parse, config.strategies):
            strategy = replace(strategy, label=scrubbed(strategy.label))  # a label lists the options
            yield Arm(
                name=(f"{case}/" if case else "") + strategy.label + suffix,
                server=config.server,
                workload=config.workload,
                strategy=strategy,
                load=config.load,
                point={"case": case, **point} if case else point,
                scripted_summary_tokens=config.summary_tokens if config.summaries == "scripted" else None,
                ask_facts=config.ask_facts,
                ledger=config.ledger,
            )


def _public_values(key: str, values: list[Any]) -> list[Any]:
    """Gives a sweep's values as they may be shown. Those that differ only in a hidden key are numbered instead."""
    public = [without_keys(value, (key,)) for value in values]
    if len(set(map(repr, public))) == len(set(map(repr, values))):
        return public
    pairs = enumerate(zip(values, public, strict=True), 1)
    return [value if value == shown else f"{HIDDEN}{number}" for number, (value, shown) in pairs]


def _brief(value: object) -> str:
    if isinstance(value, str):
        return "/".join(Path(value).parts[-2:]) if value.startswith("/") else value
    return json.dumps(value, separators=(",", ":"), default=str)


def _with(raw: Json, changes: Mapping[str, Any]) -> Json:
    raw = copy.deepcopy(raw)
    for key, value in changes.items():
        if key.count(".") > MAX_CONFIG_DEPTH:
            raise UserError(f"The key '{key[:40]}…' has more than {MAX_CONFIG_DEPTH} levels.")
        section, _, rest = key.partition(".")
        if section == "strategies" and rest:
            raw[section] = with_option(_validate(raw).strategies, rest, value)
            continue
        if key == "workload.path" and "path" not in (raw.get("workload") or {}):
            # A log replaces a generated workload, with all its keys and the context that was sized for it.
            raw["workload"] = {}
            if "server.context" not in changes and isinstance(raw.get("server"), dict):
                raw["server"].pop("context", None)
        *parents, last = [section, rest] if section == "sweep" and rest else key.split(".")
        node = raw
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, dict):
                raise UserError(f"Cannot set '{key}': '{parent}' has no keys.")
        node[last] = copy.deepcopy(value)
    return raw


def _validate(raw: Json) -> Config:
    try:
        return Config.model_validate({key: value for key, value in raw.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        # Union members appear in the location, but are not keys.
        keys, node = [], raw
        for key in problem["loc"]:
            if isinstance(node, dict) and key in node:
                keys.append(str(key))
                node = node[str(key)]
        cause = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list").rstrip(".")
        if problem["type"] == "missing":
            cause = f"the key '{problem['loc'][-1]}' is missing"
        where = f"In '{'.'.join(keys)}'" if keys else "In the config"
        raise UserError(f"{where}: {cause}{'' if cause.endswith('?') else '.'}") from None


def _read(source: str | Path) -> tuple[str, Json]:
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) not in shipped_configs():
            raise unknown("config file or name", source, shipped_configs())
        path = shipped_configs()[str(source)]
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, so it is not a config.")
    raw = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(raw, dict):
        raise UserError(f"{path} is not a config: it needs keys such as server, workload and strategies.")
    return path.stem, raw
