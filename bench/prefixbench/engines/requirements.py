"""What an engine needs of this machine. Each function refuses in one sentence, and downloads nothing."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.engines.install import package_version, pins
from prefixbench.engines.memory import own_cards
from prefixbench.engines.setup import Setup

CUDA_13_DRIVER = 580
CUDA_13_CAPABILITY = 7.5


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def not_on_apple_silicon(engine: str) -> UserError:
    return UserError(f"{engine} is not launched on Apple silicon: use mlx or llamacpp, or give a server's --url.")


def require_driver(least: int, what: str, other_way: str) -> None:
    driver = hardware.driver_version()
    if driver and driver < least:
        raise UserError(
            f"{what} needs NVIDIA driver {least} or newer, and this machine has {driver}: update it, or {other_way}."
        )


def require_cuda_13(setup: Setup) -> None:
    """The pinned vLLM and SGLang are built for CUDA 13."""
    what = f"The pinned {setup.facts.name}, built for CUDA 13,"
    require_driver(CUDA_13_DRIVER, what, "name a CUDA 12 wheel in server.package, or use llamacpp")
    for card in own_cards(setup):
        if card.capability and card.capability < CUDA_13_CAPABILITY:
            raise UserError(f"{what} does not run on a GPU of compute capability {card.capability}: use llamacpp.")


def require_compiler(purpose: str, variable: str, *names: str) -> None:
    """`variable` is the environment variable that may name another compiler."""
    if not os.environ.get(variable) and not any(map(shutil.which, names)):
        raise UserError(f"{purpose} needs a compiler, and there is no {names[0]} on PATH: install {names[0]}.")


def require_python_headers(engine: str) -> None:
    """The engine's environment is made from this interpreter, and Triton compiles against its headers."""
    if not (Path(sysconfig.get_path("include")) / "Python.h").is_file():
        raise UserError(
            f"{engine} compiles kernels against Python.h, which this Python lacks: install its headers "
            "(python3-dev), or use a Python from `uv python install`."
        )


def require_version(python: Path, package: str, least: str, extra: str) -> None:
    """Refuses an engine of the user's own that is older than any whose flags and routes are known."""
    version = package_version(python, package)
    is_unnumbered = not version or version.startswith(("0.0.0", "0.1.dev"))  # built from a checkout without tags
    if version and not is_unnumbered and version_numbers(version) < version_numbers(least):
        raise UserError(
            f"The installed {package} is {version}, and a launch needs {least} or newer: upgrade it, or set "
            f"server.package to {pins(extra)[0]}, or start it yourself and use prefixbench run --url."
        )
