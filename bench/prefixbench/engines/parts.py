"""Finds the parts of an engine by its name. A part is imported only when it is asked for."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from prefixbench.core.engine_names import ENGINE_NAMES, part_module
from prefixbench.core.errors import UserError

if TYPE_CHECKING:
    from prefixbench.engines.launching import Launcher
    from prefixbench.engines.modelling import Modeller
    from prefixbench.engines.origin import Origin
    from prefixbench.engines.setup import Setup
    from prefixbench.engines.speaking import Speaker


def _part(engine: str, part: str) -> ModuleType | None:
    name = part_module(engine, part)
    return import_module(name) if find_spec(name) else None


def launcher_of(setup: "Setup") -> "Launcher":
    part = _part(setup.facts.name, "launching")
    if part is None:
        raise UserError(f"The engine '{setup.facts.name}' cannot be launched: start it yourself, and use run --url.")
    launcher: Launcher = part.LAUNCHER(setup)
    return launcher


def speaker_of(origin: "Origin") -> "Speaker":
    from prefixbench.engines.speaking import Speaker

    part = _part(origin.facts.name, "speaking")
    speaker: Speaker = part.SPEAKER(origin) if part else Speaker(origin)
    return speaker


def modeller_of(setup: "Setup") -> "Modeller":
    part = _part(setup.facts.name, "modelling")
    if part is None:
        *others, last = [name for name in ENGINE_NAMES if find_spec(part_module(name, "modelling"))]
        raise UserError(f"There is no cache model of {setup.facts.name}: simulate {', '.join(others)} or {last}.")
    modeller: Modeller = part.MODELLER(setup)
    return modeller
