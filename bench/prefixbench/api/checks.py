"""`prefixbench.check`: does caching work on a server, or with a chat template?"""

from pathlib import Path

from prefixbench.checker.result import Check
from prefixbench.core.engine_names import ANY_ENGINE, ENGINE_NAMES
from prefixbench.core.errors import UserError, unknown
from prefixbench.core.event_loop import run_loop


def check(
    url: str | None = None,
    model: str | None = None,
    chat_template: str | Path | None = None,
    engine: str | None = None,
    seconds: float = 30,
) -> Check:
    """Checks the server at `url` within `seconds`, or else a model's template, a template file or a folder of them.

    The result has `ok`, `cases` and `as_json()`.
    """
    engine = engine and engine.lower().replace("llama.cpp", "llamacpp")
    if engine and engine not in ENGINE_NAMES:
        raise unknown("server", engine, ENGINE_NAMES)
    if url and chat_template:
        raise UserError("A running server uses its own template: give --url or --chat-template, not both.")
    if url:
        return _check_url(url, model, engine, seconds)
    if not model and not chat_template:
        raise UserError("Say what to check: a server with --url, or a template with --model or --chat-template.")
    from prefixbench.checker.template_sources import check_folder, check_template

    if chat_template and Path(chat_template).expanduser().is_dir():
        if model:
            raise UserError("A folder of templates is checked without a model: remove --model, or name one file.")
        return run_loop(check_folder(Path(chat_template).expanduser()))
    return run_loop(check_template(model, str(chat_template) if chat_template else None, engine))


def _check_url(url: str, model: str | None, engine: str | None, seconds: float) -> Check:
    from pydantic import ValidationError

    from prefixbench.checker.server import check_server
    from prefixbench.config.server import ServerConfig

    try:
        config = ServerConfig.model_validate({"url": url, "model": model, "engine": engine or ANY_ENGINE})
    except ValidationError as error:
        raise UserError(f"--url cannot be used: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    return run_loop(check_server(config, seconds))
