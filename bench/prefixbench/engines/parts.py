"""Finds the parts of an engine by its name. A part is imported only when it is asked for."""

from typing import TYPE_CHECKING

from prefixbench.core.errors import UserError
from prefixbench.engines.finding import engines_with, find_part

if TYPE_CHECKING:
    from prefixbench.engines.launching import Launcher
    from prefixbench.engines.modelling import Modeller
    from prefixbench.engines.origin import Origin
    from prefixbench.engines.setup import Setup
    from prefixbench.engines.speaking import Speaker


def launcher_of(setup: "Setup") -> "Launcher":
    part = find_part(setup.facts.name, "launching")
    if part is None:
        raise UserError(f"The engine '{setup.facts.name}' cannot be launched: start it yourself, and use run --url.")
    launcher: Launcher = part.LAUNCHER(setup)
    return launcher


def speaker_of(origin: "Origin") -> "Speaker":
    from prefixbench.engines.speaking import Speaker

    part = find_part(origin.facts.name, "speaking")
    speaker: Speaker = part.SPEAKER(origin) if part else Speaker(origin)
    return speaker


def modeller_of(setup: "Setup") -> "Modeller":
    part = find_part(setup.facts.name, "modelling")
    if part is None:
        raise UserError(f"There is no cache model of {setup.facts.name}: simulate {engines_with('modelling')}.")
    modeller: Modeller = part.MODELLER(setup)
    return modeller
