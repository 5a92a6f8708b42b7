"""Downloads from the Hugging Face Hub, which work offline once they have finished."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.files import cache_dir, replace_file

PREFERRED_QUANTS = ("q4_k_m", "q8_0")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def fetch(repo: str, purpose: str, choose: Callable[[list[str]], list[str]]) -> list[Path]:
    """The files that `choose` picks from the repository's list, in the Hub's usual cache."""
    if paths := _fetched(repo, purpose):
        return paths
    paths, receipt = _download(repo, choose), _receipt(repo, purpose)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    replace_file(receipt, json.dumps(paths, default=str).encode())
    return paths


def _receipt(repo: str, purpose: str) -> Path:
    return cache_dir() / "hub" / hashlib.sha256(f"{repo} {purpose}".encode()).hexdigest()[:16]


def _fetched(repo: str, purpose: str) -> list[Path]:
    """Gives the files of an earlier fetch, if all are still there."""
    receipt = _receipt(repo, purpose)
    paths = [Path(path) for path in json.loads(receipt.read_bytes())] if receipt.exists() else []
    return paths if all(path.exists() for path in paths) else []


def refuse_gguf_download(name: str) -> None:
    """Refuses a Hub model whose tokenizer comes only inside its weights, unless those are already here."""
    repo, _, wanted = name.partition(":")
    refusal = UserError(f"simulate fetches no weights, so it cannot read {name}: name the original model, or a file.")

    def choose(names: list[str]) -> list[str]:
        suffixes = {Path(each).suffix for each in names}
        if "config.json" not in names or (".gguf" in suffixes and ".safetensors" not in suffixes):
            raise refusal
        return ["config.json"]

    if _fetched(repo, wanted):
        return
    if wanted:
        raise refusal
    fetch(repo, "config.json alone", choose)


def _download(repo: str, choose: Callable[[list[str]], list[str]]) -> list[Path]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_OFFLINE
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        if HF_HUB_OFFLINE:
            folder = Path(hub.snapshot_download(repo, allow_patterns="config.json"))
            listed = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        else:
            listed = hub.list_repo_files(repo)
        names = choose(listed)
        say(f"Fetching {len(names)} file(s) of {repo}")
        folder = Path(hub.snapshot_download(repo, allow_patterns=names))
    except UserError:
        raise
    except Exception as error:  # the Hub's client passes its HTTP library's errors through
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise UserError(
                f"'{repo}' is neither a local model nor one that the Hub gives you: check the name, or set HF_TOKEN."
            ) from None
        raise RunError(f"Cannot download {repo}: {' '.join(str(error).split())[:200]}") from None
    return [folder / name for name in names]


def choose_gguf(repo: str, names: list[str], wanted: str) -> list[str]:
    """One GGUF model of a repository, with all its shards. `wanted` is a file name or a quantisation."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(_SHARD.sub("", name), []).append(name)
    if len(models) == 1 and not wanted:
        return next(iter(models.values()))
    for tag in [_SHARD.sub("", wanted).lower().removesuffix(".gguf")] if wanted else PREFERRED_QUANTS:
        found = [name for name in models if re.search(rf"(^|[-./]){re.escape(tag)}\.gguf$", name.lower())]
        if found:
            return models[min(found, key=len)]
    if not models:
        raise UserError(f"{repo} has neither a config.json nor a GGUF file: choose another model.")
    raise UserError(f"Name one file of {repo}, as {repo}:FILE. It has {', '.join(models)}.")
