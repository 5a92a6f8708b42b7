"""Finds a model without fetching its weights. Of a GGUF repository it reads only the files' headers."""

import hashlib
from pathlib import Path
from typing import Any

from prefixbench.core.console import say
from prefixbench.core.errors import UserError
from prefixbench.core.files import cached_folder
from prefixbench.models import hub

HEADER_BYTES = 32 << 20  # the largest vocabularies take half of this


def name_without_weights(name: str) -> str:
    """Gives a name for which `find_model` fetches no weights: the same one, or that of a file with only a header."""
    repo = name.partition(":")[0]
    is_local = Path(name).expanduser().exists() or repo.startswith(("/", ".", "~")) or repo.endswith(".gguf")
    if is_local or repo.count("/") != 1:
        return name
    try:
        hub.refuse_gguf_download(name)
    except UserError:
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        folder = cached_folder(f"headers/{digest}", lambda folder: _fetch_headers(name, folder))
        return str(min(folder.glob("*.gguf")))
    return name


def _fetch_headers(name: str, folder: Path) -> None:
    import huggingface_hub

    repo, _, wanted = name.partition(":")
    try:
        for file in hub.choose_gguf(repo, huggingface_hub.list_repo_files(repo), wanted):
            say(f"Reading the header of {file}")
            with huggingface_hub.HfFileSystem().open(f"{repo}/{file}", "rb") as remote:
                write_header(remote, remote.size, folder / Path(file).name)
    except UserError:
        raise
    except Exception as error:  # the Hub's client passes its HTTP library's errors through
        cause = " ".join(str(error).split())[:100]
        raise UserError(f"Cannot read {name} on the Hub ({cause}): check the name, or set HF_TOKEN.") from None


def write_header(source: Any, size_bytes: int, path: Path) -> None:
    """Writes a file of the true size, whose weights are a hole that takes no room on the disk."""
    with path.open("wb") as file:
        file.write(source.read(HEADER_BYTES))
        file.truncate(size_bytes)
