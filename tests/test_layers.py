"""What import-linter cannot see: the modules that are loaded only when they are used."""

import subprocess
import sys


def loaded_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_reading_a_config_loads_no_strategy_or_importer():
    modules = loaded_by(
        "from prefixbench.runner.config import Config\n"
        "Config.model_validate({'workload': {'path': 'log'}, 'strategies': ['tokenpilot']})"
    )
    assert not [name for name in modules if name.startswith(("prefixbench.strategies", "prefixbench.logs"))]


def test_no_folder_hides_a_public_function():
    code = """
import importlib, pkgutil, types, prefixbench
for module in pkgutil.iter_modules(prefixbench.__path__):
    if module.ispkg:
        importlib.import_module(f"prefixbench.{module.name}")
assert not any(isinstance(getattr(prefixbench, name), types.ModuleType) for name in prefixbench.__all__)
"""
    assert "prefixbench.runner" in loaded_by(code)
