"""What run.json says of a server."""

import hashlib

from prefixbench.config.server import ServerConfig
from prefixbench.engines.facts import SAVES_MORE_STATES, facts_of
from prefixbench.engines.origin import Attached
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models.shape import Kind
from prefixbench.results.meta import ServerDescription


def describe_own(setup: Setup, resolved: Resolved) -> ServerDescription:
    """Describes a server that is launched or simulated."""
    model, template = setup.model, setup.template
    description = _describe(setup.facts.name, model.name, setup.config, resolved)
    description["device"] = setup.device
    description["template"] = hashlib.sha256(template.encode()).hexdigest()[:12] if template else None
    description["rankable"] = setup.facts.ranked_on_cpu or setup.device != "cpu"
    if model.needs_checkpoints:
        _describe_states(description, model.shape.kind, setup.flags)
    return description


def describe_attached(origin: Attached, config: ServerConfig, resolved: Resolved) -> ServerDescription:
    description = _describe(origin.facts.name, origin.served_name, config, resolved)
    if resolved.kind in (Kind.WINDOW, Kind.RECURRENT):
        _describe_states(description, resolved.kind, UserFlags(resolved.flags))
    return description


def _describe_states(description: ServerDescription, kind: Kind, flags: UserFlags) -> None:
    """Adds whether hits end at saved states, and whether the server has been told to save more of them."""
    fixes = facts_of(description["engine"]).fixes
    description["has_windows"] = kind is Kind.WINDOW
    if kind is Kind.WINDOW and fixes.whole_window_flag and flags.has(fixes.whole_window_flag):
        return  # it caches like a plain model
    description["needs_checkpoints"] = True
    value = flags.value(*fixes.checkpoint_flags)
    description["details"][SAVES_MORE_STATES] = value is not None and fixes.checkpoint_value in (None, value)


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
