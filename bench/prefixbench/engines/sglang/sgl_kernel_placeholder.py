"""Installed as `sgl_kernel` for SGLang on a CPU, which imports kernels that have no wheel and never calls them."""

import sys
from collections.abc import Callable
from typing import NoReturn

__path__: list[str] = []
sys.modules[f"{__name__}.mamba"] = sys.modules[__name__]


def __getattr__(kernel: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"This model needs the CPU kernel {kernel}: build SGLang's sgl-kernel from source.")

    if kernel.startswith("__"):
        raise AttributeError(kernel)
    return refuse
