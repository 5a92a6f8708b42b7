"""Finds the file that holds one part of an engine."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from prefixbench.core.engine_names import ENGINE_NAMES, part_module


def find_part(engine: str, part: str) -> ModuleType | None:
    name = part_module(engine, part)
    return import_module(name) if find_spec(name) else None


def engines_with(part: str) -> str:
    """Lists, for a message, the engines that have this part."""
    *others, last = [engine for engine in ENGINE_NAMES if find_spec(part_module(engine, part))]
    return f"{', '.join(others)} or {last}"
