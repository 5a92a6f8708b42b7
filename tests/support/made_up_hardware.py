"""Machines that are not at hand. Their GPUs are made up by an `nvidia-smi` or `rocm-smi` on PATH."""

import contextlib
import os
import platform
from dataclasses import dataclass

import pytest

from prefixbench.core import hardware

NVIDIA_SMI = """#!/bin/sh
case "$1" in
*=name,memory.total) printf '{listing}';;
*=memory.total) echo {mib} MiB;;
*=memory.free) echo {free_mib} MiB;;
*=driver_version) echo {driver};;
*=compute_cap) echo {capability};;
*) exit 2;;
esac
"""


@dataclass(frozen=True)
class Machine:
    gpu_mib: int = 0
    gpus: int = 1
    used_mib: int = 300
    driver: str = "580.95.05"
    capability: float = 8.9
    tools: tuple[str, ...] = ("gcc", "g++", "nvcc")
    mac_gib: int = 0


MACHINES = {
    "8 GB": Machine(8188, used_mib=700),
    "12 GB": Machine(12_282),
    "16 GB": Machine(16_376),
    "24 GB": Machine(24_564),
    "8 x 80 GB": Machine(81_559, gpus=8, capability=9.0),
    "old driver": Machine(24_564, driver="535.183.01"),
    "no nvcc": Machine(24_564, tools=("gcc", "g++")),
    "no compiler": Machine(24_564, tools=()),
    "ROCm": Machine(tools=("gcc", "g++", "rocm-smi")),
    "16 GB Mac": Machine(mac_gib=16),
    "64 GB Mac": Machine(mac_gib=64),
}


def write_program(path, text="#!/bin/sh\n"):
    path.write_text(text)
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def made_up(machine, folder):
    """PATH holds only the machine's own tools, so no installed engine is found."""
    folder.mkdir()
    for tool in machine.tools:
        write_program(folder / tool)
    if machine.gpu_mib:
        fields = {"mib": machine.gpu_mib, "free_mib": machine.gpu_mib - machine.used_mib, **vars(machine)}
        listing = f"Made-up GPU, {machine.gpu_mib} MiB\\n" * machine.gpus
        write_program(folder / "nvidia-smi", NVIDIA_SMI.format(listing=listing, **fields))
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() & {"CC", "CXX", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}:
            patch.delenv(name)
        patch.setenv("PATH", str(folder))
        patch.setenv("CUDA_HOME", str(folder))
        patch.setattr(platform, "system", lambda: "Darwin" if machine.mac_gib else "Linux")
        patch.setattr(platform, "machine", lambda: "arm64" if machine.mac_gib else "x86_64")
        patch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))
        patch.setattr(hardware, "memory_bytes", lambda: (machine.mac_gib or 64) * 2**30)
        try:
            _forget()
            yield patch
        finally:
            _forget()


def _forget():
    hardware.gpus.cache_clear()
    hardware.card.cache_clear()
