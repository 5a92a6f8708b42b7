"""Finds a model, and gives it in the form that an engine needs."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from prefixbench.core import hardware
from prefixbench.core.console import say
from prefixbench.core.errors import UserError
from prefixbench.core.files import cached_folder
from prefixbench.core.messages import Json
from prefixbench.models import gguf_tokenizer, hub
from prefixbench.models.defaults import largest_fitting
from prefixbench.models.gguf_file import GgufFile, read_gguf
from prefixbench.models.shape import SHAPE_ERRORS, Kind, ModelShape
from prefixbench.models.shape_config import has_window_or_state, shape_of_config
from prefixbench.models.shape_gguf import shape_of_gguf

Quantization = Literal["f32", "f16", "q8_0", "q4_0"]
WEIGHTLESS = "weightless"
WEIGHTLESS_MODELS = (WEIGHTLESS, "weightless-window", "weightless-recurrent")
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACCELERATOR_MODEL = largest_fitting(False, None).name
ACCELERATOR_GGUF = largest_fitting(True, None).name
OUR_TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")
_SMALL_FILES = (".json", ".jinja", ".model", ".txt", ".tiktoken")


@dataclass(frozen=True)
class Model:
    name: str
    path: Path  # a GGUF file, or a folder with config.json and the tokenizer
    on_hub: bool = False

    @property
    def is_gguf(self) -> bool:
        return self.path.is_file()

    @property
    def is_weightless(self) -> bool:
        return is_weightless(self.name)

    def read(self, name: str) -> Json:
        path = self.path / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}): download the model again.") from None

    @cached_property
    def config(self) -> Json:
        config = self.read("config.json")
        return {**config, **config.get("text_config", {})}

    @cached_property
    def gguf_file(self) -> GgufFile:
        return read_gguf(self.path)

    @cached_property
    def shape(self) -> ModelShape:
        try:
            if self.is_gguf:
                return shape_of_gguf(self.gguf_file.metadata, self.gguf_file.parameters, self.gguf_file.size_bytes)
            return shape_of_config(self.config)
        except SHAPE_ERRORS as error:
            source = "GGUF metadata" if self.is_gguf else "config.json"
            fault = f"lacks {error}" if isinstance(error, KeyError) else f"has a value that makes no sense ({error})"
            raise UserError(f"The {source} of {self.name} {fault}: name a language model's own files.") from None

    @property
    def context_tokens(self) -> int | None:
        return self.shape.context_tokens if self.is_gguf else self.config.get("max_position_embeddings")

    @property
    def has_tokenizer(self) -> bool:
        if self.is_gguf:
            return gguf_tokenizer.is_known(self.gguf_file.metadata)
        return (self.path / "tokenizer.json").is_file()

    @property
    def needs_checkpoints(self) -> bool:
        """Sliding-window and recurrent layers can be rolled back only to a saved state."""
        if self.is_gguf:
            return self.shape.kind is not Kind.PLAIN
        return has_window_or_state(self.config)  # a model whose sizes cannot be read can still be run

    def kv_bytes_per_token(self, value_bytes: int) -> int:
        return self.shape.kv_bytes_per_token(value_bytes)

    @cached_property
    def own_template(self) -> str:
        if self.is_gguf:
            return _gguf_template(self.gguf_file.metadata)
        if (file := self.path / "chat_template.jinja").is_file():
            return file.read_text(encoding="utf-8")
        template = self.read("tokenizer_config.json").get("chat_template") or ""
        if isinstance(template, str):
            return template
        named = {entry["name"]: entry["template"] for entry in template}
        return str(named.get("tool_use") or named.get("default", ""))

    def weights(self) -> Path:
        """A folder with the safetensors files."""
        if self.is_gguf:
            raise UserError(f"{self.name} is a GGUF model, which only the llama.cpp engines read: use safetensors.")
        folder = self.path
        if self.on_hub:
            folder = hub.fetch(self.name, "weights", lambda names: _top(names, ".safetensors"))[0].parent
        if not any(folder.glob("*.safetensors")):
            raise UserError(f"{self.name} has no safetensors files: choose a model that has, or a GGUF file.")
        return folder

    def cache_name(self, form: str, *others: Path) -> str:
        """Changes whenever the model's files do."""
        files = sorted(file for file in self.weights().iterdir() if file.suffix in (*_SMALL_FILES, ".safetensors"))
        state = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        state += [(file.read_text(encoding="utf-8"), 0, 0) for file in others]
        return f"models/{Path(self.name).name}-{form}-{hashlib.sha256(repr(state).encode()).hexdigest()[:12]}"

    def gguf(self, quantization: Quantization, template: Path | None = None) -> Path:
        """The model as a GGUF file. One that is converted here carries `template`."""
        if self.is_gguf:
            return self.path
        if self.config.get("model_type") != "llama" and not self.is_weightless:
            raise UserError(f"Only Llama-architecture models can be converted, unlike {self.name}: use its GGUF file.")

        def convert(folder: Path) -> None:
            from prefixbench.models.convert import write_gguf

            say(f"Converting {self.name} to GGUF ({quantization})")
            write_gguf(self, folder / "model.gguf", quantization, template)

        return cached_folder(self.cache_name(quantization, *filter(None, [template])), convert) / "model.gguf"


def _gguf_template(metadata: Json) -> str:
    template = str(metadata.get("tokenizer.chat_template.tool_use") or metadata.get("tokenizer.chat_template", ""))
    has_first_token = "bos_token" in template or gguf_tokenizer.special_token(metadata, "bos_token") in template
    if template and gguf_tokenizer.adds_first_token(metadata) and not has_first_token:
        return "{{ bos_token }}" + template  # llama.cpp adds it when it tokenises
    return template


def is_weightless(name: str | None) -> bool:
    """Tells whether the name is that of a generated model, whose answers and times mean nothing."""
    return name is not None and name.lower() in WEIGHTLESS_MODELS


def default_model(reads_gguf: bool, device: str | None = None) -> str:
    """Names the model for a kind of device, which by default is this machine's. It assumes ample memory."""
    if (device or hardware.device()) == "cpu":
        return CPU_MODEL
    return ACCELERATOR_GGUF if reads_gguf else ACCELERATOR_MODEL


def fitting_model(reads_gguf: bool, device: str) -> str:
    """Names the default model for a launch on this machine, whose GPU may be small."""
    if device == "cpu":
        return CPU_MODEL
    return largest_fitting(reads_gguf, hardware.accelerator_bytes()).name


@cache
def find_model(name: str) -> Model:
    """Fetches no weights, except for a GGUF repository."""
    if is_weightless(name):
        from prefixbench.models.weightless import weightless_folder

        return Model(name.lower(), weightless_folder(name.lower(), find_model(CPU_MODEL).path))
    path = Path(name).expanduser().absolute()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{name} is not a GGUF file: name one, or a model's folder.")
        return Model(name, path)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UserError(f"The folder {name} has no config.json: name a model's folder, or a GGUF file.")
        return Model(name, path)
    repo, _, wanted = name.partition(":")
    if repo.count("/") > 1 or repo.startswith(("/", ".", "~")) or repo.endswith(".gguf"):
        raise UserError(f"The model {name} does not exist: give a path, a Hub id, or OWNER/REPO:FILE.")

    def choose(names: list[str]) -> list[str]:
        only_gguf = any(n.endswith(".gguf") for n in names) and not any(n.endswith(".safetensors") for n in names)
        if wanted or only_gguf or "config.json" not in names:
            return hub.choose_gguf(repo, names, wanted)
        return _top(names)

    first = hub.fetch(repo, wanted, choose)[0]
    return Model(name, first) if first.suffix == ".gguf" else Model(name, first.parent, on_hub=True)


def _top(names: list[str], *suffixes: str) -> list[str]:
    return [name for name in names if "/" not in name and name.endswith((*_SMALL_FILES, *suffixes))]


def template_file(given: str | None, model: Model | None) -> Path | None:
    """The template that replaces the model's own: the user's, or ours where a ChatML one ignores tools."""
    if given == "chatml-tools":
        return OUR_TEMPLATE
    if given:
        path = Path(given).expanduser().absolute()
        if not path.is_file():
            raise UserError(f"The chat template {given} does not exist: give a Jinja file.")
        return path
    # A GGUF file keeps its own, since llama-cpp-python cannot be given another.
    own = model.own_template if model and not model.is_gguf else ""
    return OUR_TEMPLATE if "<|im_start|>" in own and "tools" not in own else None
