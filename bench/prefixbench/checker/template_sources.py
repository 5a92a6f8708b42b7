"""Finds the template to check: a model's own, a file, or each file of a folder."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.checker.result import FolderCheck, TemplateCheck
from prefixbench.checker.template import TemplateChecker
from prefixbench.core.errors import UserError
from prefixbench.engines.facts import facts_of
from prefixbench.models import Model, find_model, template_file
from prefixbench.models.prompter import Prompter
from prefixbench.models.shape import Kind

if TYPE_CHECKING:
    from prefixbench.engines.modelling import Modelled

MOST_TEMPLATE_BYTES = 1_000_000
SUFFIXES = (".jinja", ".jinja2", ".j2")
OPENING_TOKENS = 400
HYBRID_OPENING_TOKENS = 4000  # well beyond a window, and several of the largest blocks
DEFAULT_ENGINE = "llamacpp"


async def check_template(model_name: str | None, given: str | None, engine: str | None) -> TemplateCheck:
    model = find_model(model_name) if model_name else None
    # A weightless model is always served with our template. Any other is checked as its makers ship it.
    file = template_file(given, model if model and model.is_weightless else None)
    template = _read(file) if file else model.own_template if model else ""
    if not template.strip():
        raise UserError(f"{given or model_name} has no chat template: give a Jinja file with --chat-template.")
    result = TemplateCheck(file.name if file and given else f"the template of {model_name}", model_name)
    dialect = facts_of(engine or DEFAULT_ENGINE).dialect
    template = _with_plain_blocks(template)
    if model and model.has_tokenizer:
        prompter = Prompter.of_model(model, template, dialect)
    else:
        prompter = Prompter.approximate(template, dialect)
    result.approximate = not prompter.exact
    checker = TemplateChecker(prompter, OPENING_TOKENS)
    if model:
        result.kind = model.shape.kind if model.needs_checkpoints else Kind.PLAIN
    if model and model.needs_checkpoints:
        result.engine = engine or DEFAULT_ENGINE
        checker = TemplateChecker(prompter, HYBRID_OPENING_TOKENS, _cache_maker(model, result.engine))
        result.notes += _cache_maker(model, result.engine)().notes()
    await checker.fill(result)
    if result.error:
        raise UserError(f"{result.error} Give a chat template for text conversations.")
    if note := await checker.other_mode_note(result):
        result.notes.append(note)
    return result


def _cache_maker(model: Model, engine: str) -> Callable[[], "Modelled"]:
    from prefixbench.config.server import ServerConfig
    from prefixbench.engines.parts import modeller_of
    from prefixbench.engines.setup import Setup

    config = ServerConfig.model_validate({"engine": engine, "model": model.name, "device": "cuda"})
    return modeller_of(Setup(config)).empty_cache


async def check_folder(folder: Path) -> FolderCheck:
    """A file that cannot be read or rendered gets a row that says so."""
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
    if not files:
        raise UserError(f"The folder {folder} holds no .jinja file: name a template, or a folder of them.")
    results = []
    for file in files:
        result = TemplateCheck(str(file.relative_to(folder)))
        try:
            await TemplateChecker(Prompter.approximate(_with_plain_blocks(_read(file))), OPENING_TOKENS).fill(result)
        except UserError as error:
            result.error = str(error)
        results.append(result)
    return FolderCheck(results)


def _with_plain_blocks(template: str) -> str:
    """Turns transformers' `generation` block into one that trims the white space around it in the same way."""
    template = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", template)


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > MOST_TEMPLATE_BYTES:
            raise UserError(f"{file.name} is larger than 1 MB, which no chat template is: give a Jinja file.")
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file.name} cannot be read as UTF-8 text ({error}): give a Jinja file.") from None
    if not text.strip():
        raise UserError(f"{file.name} is empty: give a Jinja file.")
    return text
