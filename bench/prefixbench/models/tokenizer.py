"""Loads a model's tokenizer."""

import os
from pathlib import Path
from typing import Any

from prefixbench.core.errors import UserError
from prefixbench.models import Model, gguf_tokenizer
from prefixbench.models.shape import SHAPE_ERRORS


def load_tokenizer(model: Model, through_transformers: bool) -> Any:
    """Gives a `tokenizers.Tokenizer`."""
    if not model.is_gguf:
        return _from_folder(model.path, through_transformers)
    try:
        return gguf_tokenizer.build(model.gguf_file.metadata)
    except SHAPE_ERRORS:
        raise UserError(f"The vocabulary in {model.name} cannot be read: name the original model instead.") from None


def special_token_names(model: Model) -> dict[str, str]:
    """The variables `bos_token` and `eos_token` of a chat template."""
    if model.is_gguf:
        return {key: gguf_tokenizer.special_token(model.gguf_file.metadata, key) for key in ("bos_token", "eos_token")}
    config = model.read("tokenizer_config.json")
    found = {key: config.get(key) or "" for key in ("bos_token", "eos_token")}
    return {key: token["content"] if isinstance(token, dict) else token for key, token in found.items()}


def _from_folder(folder: Path, through_transformers: bool) -> Any:
    if through_transformers:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns that torch is missing
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    else:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
