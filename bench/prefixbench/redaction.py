"""Takes private details out of what a run folder stores outside text/."""

from pathlib import Path
from typing import Any

from prefixbench.guard import without_paths


def portable(value: Any) -> Any:
    """A copy that names no absolute path."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if isinstance(value, str) and value.startswith("/") and "\n" not in value:
        return f"…/{Path(value).name}"
    return without_paths(value) if isinstance(value, str) else value
