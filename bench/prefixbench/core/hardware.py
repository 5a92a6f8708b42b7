"""What this machine has."""

import os
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from prefixbench.core.messages import Json

Device = Literal["cuda", "metal", "cpu"]


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else ""


@cache
def gpus() -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return _output("nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader").splitlines()


def gpu_ids() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible and gpus() else [str(number) for number in range(len(gpus()))]


def device() -> Device:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "metal"
    return "cuda" if gpus() else "cpu"


def _cpuinfo(key: str) -> str:
    path = Path("/proc/cpuinfo")
    found = re.search(rf"^{key}\s*: (.*)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else ""


def cpu_flags() -> set[str]:
    return set(_cpuinfo("flags").split())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> Json:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpuinfo("model name") or _output("sysctl", "-n", "machdep.cpu.brand_string"),
        "cores": cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "device": device(),
        "gpus": gpus(),
    }


def summary() -> str:
    """Equal on like machines. It leaves out the number of GPUs, as a server uses only its own."""
    return ", ".join([f"{cores()} cores of {describe()['cpu']}", *dict.fromkeys(gpus())])
