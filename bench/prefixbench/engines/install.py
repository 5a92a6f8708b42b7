"""Gets servers, each into its own cached environment."""

import asyncio
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prefixbench.core.console import say
from prefixbench.core.errors import RunError
from prefixbench.core.files import cached_folder
from prefixbench.core.scrubbing import without_secrets


def _folder_name(name: str, *recipe: object) -> str:
    return f"engines/{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"


def conda_prefix(name: str, spec: str) -> Path:
    """A folder with a conda-forge package and all it needs. No conda has to be installed."""

    async def install(folder: Path) -> None:
        import rattler

        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, folder, execute_link_scripts=False, show_progress=False)

    def build(folder: Path) -> None:
        say(f"Installing {spec} from conda-forge")
        try:
            with ThreadPoolExecutor() as pool:  # the caller's event loop is already running
                pool.submit(asyncio.run, install(folder)).result()
        except Exception as error:  # rattler's errors share no base class
            raise RunError(f"Cannot install {spec} from conda-forge: {str(error).strip()[:400]}") from None

    return cached_folder(_folder_name(name, spec), build)


def pins(extra: str) -> list[str]:
    """The requirements of one of this package's extras."""
    marker = f"extra == '{extra}'"
    found = (line.replace('"', "'") for line in importlib.metadata.requires("prefixbench") or ())
    return [line.removesuffix(marker).rstrip().removesuffix("and").rstrip("; ") for line in found if marker in line]


def installed_python(module: str, script: str | None = None) -> Path | None:
    """The interpreter of an engine that the user has installed: here, in the active environment or on PATH."""
    if importlib.util.find_spec(module):
        return Path(sys.executable)
    launcher = shutil.which(script) if script else None
    beside = Path(launcher).resolve().with_name("python") if launcher else None
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{module}'))"
    for python in (str(found) for found in (beside, shutil.which("python3")) if found):
        if Path(python).exists() and subprocess.run([python, "-P", "-c", probe], capture_output=True).returncode == 0:
            return Path(python)
    return None


def python_env(
    name: str,
    requirements: Sequence[str],
    excludes: Sequence[str] = (),
    cpu_torch: bool = False,
    cmake_args: str | None = None,
) -> Path:
    """The interpreter of an environment that holds `requirements`."""

    def build(folder: Path) -> None:
        import uv

        say(f"Installing {without_secrets(' '.join(requirements))}; this can take several minutes, once")
        (folder / "excludes.txt").write_text("\n".join(excludes))
        # A requirement's URL may hold a key, so it goes through standard input, and not through a file.
        install = ["pip", "install", "--python", str(folder / "venv"), "-r", "-"]
        install += ["--excludes", str(folder / "excludes.txt")] if excludes else []
        if cpu_torch:
            links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
            install += links or ["--torch-backend=cpu"]
        if cmake_args:
            install.append(f"--config-setting=cmake.args={cmake_args}")
        for arguments in (["venv", "--python", sys.executable, str(folder / "venv")], install):
            result = subprocess.run(
                [uv.find_uv_bin(), "--quiet", *arguments],
                input="\n".join(requirements),
                env=os.environ | {"UV_NO_WRAP": "1"},  # a key is found only in a URL that is on one line
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise RunError(f"Cannot install {name}. uv ends with:\n{without_secrets(result.stderr)[-1500:]}")

    recipe = (list(requirements), list(excludes), cmake_args, sys.version_info[:2])
    return cached_folder(_folder_name(name, *recipe), build) / "venv" / "bin" / "python"


def package_version(python: Path, package: str) -> str | None:
    script = f"import importlib.metadata as m; print(m.version('{package}'))"
    return subprocess.run([python, "-c", script], capture_output=True, text=True).stdout.strip() or None
