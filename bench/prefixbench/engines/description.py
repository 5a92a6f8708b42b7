"""What run.json says of a server."""

import hashlib

from prefixbench.config.server import ServerConfig
from prefixbench.engines.origin import Attached
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.results.meta import ServerDescription


def describe_own(setup: Setup, resolved: Resolved) -> ServerDescription:
    """Describes a server that is launched or simulated."""
    model, template = setup.model, setup.template
    description = _describe(setup.facts.name, model.name, setup.config, resolved)
    description["device"] = setup.device
    description["template"] = hashlib.sha256(template.encode()).hexdigest()[:12] if template else None
    description["rankable"] = setup.facts.ranked_on_cpu or setup.device != "cpu"
    description["needs_checkpoints"] = model.needs_checkpoints
    description["has_windows"] = model.needs_checkpoints and bool(model.shape.window_layers)
    return description


def describe_attached(origin: Attached, config: ServerConfig, resolved: Resolved) -> ServerDescription:
    return _describe(origin.facts.name, origin.served_name, config, resolved)


def _describe(engine: str, model: str, config: ServerConfig, resolved: Resolved) -> ServerDescription:
    """Gives what the server's own answers tell."""
    return ServerDescription(
        engine=engine,
        model=model,
        version=resolved.version,
        url=config.url,
        command=None,
        replicas=len(config.members()),
        device=None,
        precision=resolved.precision,
        template=None,
        context=resolved.context,
        block_tokens=resolved.block_tokens,
        cache_tokens=resolved.cache_tokens,
        slots=resolved.slots,
        caching=resolved.caching,
        rankable=False,
        needs_checkpoints=False,
        has_windows=False,
        details=dict(resolved.details),
        notes=list(resolved.notes),
    )
