"""What this machine has."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU."""

    total_bytes: int
    free_bytes: int
    capability: float | None  # its compute capability, which old drivers do not tell


def _gpu_number(field: str, gpu_id: str) -> float | None:
    found = re.match(
        r"\d+(\.\d+)?", _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", f"--id={gpu_id}")
    )
    return float(found[0]) if found else None


@cache
def card(gpu_id: str) -> Card | None:
    """Describes a GPU as it was before any server of ours started. Gives None if it has no memory of its own."""
    total_mib = _gpu_number("memory.total", gpu_id)
    if not total_mib:
        return None
    free_mib = _gpu_number("memory.free", gpu_id)
    free_mib = total_mib if free_mib is None else free_mib
    return Card(int(total_mib * 2**20), int(free_mib * 2**20), _gpu_number("compute_cap", gpu_id))


def driver_version() -> int | None:
    """Gives the major version of NVIDIA's driver."""
    version = _gpu_number("driver_version", gpu_ids()[0]) if gpu_ids() else None
    return int(version) if version else None


def has_cuda_toolkit() -> bool:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return bool(shutil.which("nvcc")) or (Path(home) / "bin" / "nvcc").is_file()


def has_rocm() -> bool:
    return any(map(shutil.which, ("rocm-smi", "amd-smi", "rocminfo"))) or Path("/dev/kfd").exists()


def unused_gpu() -> str | None:
    """On a machine that counts as a CPU, names a GPU that it has all the same, and says how to use it."""
    if has_rocm():
        return "This machine has an AMD GPU (ROCm): start a ROCm server yourself, and use prefixbench run --url."
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        return "nvidia-smi is installed but lists no GPU: if there is one, mend its driver."
    return None


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def metal_bytes() -> int:
    """Gives the part of a Mac's memory that macOS lets the GPU use."""
    total_bytes = memory_bytes()
    return total_bytes * 3 // 4 if total_bytes > 36 * 2**30 else total_bytes * 2 // 3


def accelerator_bytes() -> int | None:
    """Gives the memory of the smallest visible GPU, or of a Mac's. It is None on a CPU."""
    if device() == "metal":
        return metal_bytes()
    return min((found.total_bytes for found in map(card, gpu_ids()) if found), default=None)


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
        "memory_gib": round(memory_bytes() / 2**30),
        "device": device(),
        "gpus": gpus(),
    }


def summary() -> str:
    """Equal on like machines. It leaves out the number of GPUs, as a server uses only its own."""
    return ", ".join([f"{cores()} cores of {describe()['cpu']}", *dict.fromkeys(gpus())])
