"""The settings of a server of our own, which is launched or simulated."""

from functools import cached_property
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.engines.facts import facts_of
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models import OUR_TEMPLATE, Model, find_model, fitting_model, template_file
from prefixbench.models.defaults import CONTEXT_TOKENS, known_shape
from prefixbench.models.prompter import Prompter

DEFAULT_CONTEXT = {"cpu": 8192, "cuda": 32_768, "metal": 32_768}


class Setup:
    """Fills in what the config leaves open. The device is this machine's, unless another is named."""

    def __init__(self, config: ServerConfig, device: hardware.Device | None = None, replica: int = 0) -> None:
        self.config, self.replica = config, replica
        self.device = device or config.device or hardware.device()
        self.facts = facts_of(config.engine)
        self.flags = UserFlags(config.args)
        self.served_name = self.facts.served_name

    @property
    def model_name(self) -> str:
        return self.config.model or fitting_model(self.facts.reads_gguf, self.device)

    @cached_property
    def model(self) -> Model:
        return find_model(self.model_name)

    @cached_property
    def template_file(self) -> Path | None:
        if self.config.chat_template == "chatml-drops-reasoning":
            return OUR_TEMPLATE.with_name("chatml_drops_reasoning.jinja")
        return template_file(self.config.chat_template, self.model)

    @property
    def template(self) -> str:
        return self.template_file.read_text(encoding="utf-8-sig") if self.template_file else self.model.own_template

    @cached_property
    def prompter(self) -> Prompter | None:
        """None where the tokenizer is not at hand."""
        if not self.template or not self.model.has_tokenizer:
            return None
        return Prompter.of_model(self.model, self.template, self.facts.dialect)

    @property
    def replicas(self) -> int:
        return len(self.config.members())

    @property
    def replica_name(self) -> str:
        """The model name in this replica's replies, which tells it apart behind a router."""
        return self.served_name if self.replicas == 1 else f"{self.served_name}-{self.replica}"

    @cached_property
    def context(self) -> int:
        """The context to launch with."""
        wanted = self.config.context
        # A look at a GGUF model downloads it, and a default model is known to hold this much.
        is_known_to_fit = known_shape(self.model_name) and (wanted or 0) <= CONTEXT_TOKENS
        limit = CONTEXT_TOKENS if is_known_to_fit else self.model.context_tokens
        if limit and wanted and wanted > limit:
            raise UserError(f"{self.model.name} holds {limit:,} tokens, not {wanted:,}: lower server.context.")
        default = DEFAULT_CONTEXT[self.device]
        return wanted or min(default, limit or default, self.config.cache_tokens or default)

    def check(self) -> None:
        """Refuses settings that cannot work, before anything is installed or started."""
        for key in ("slots", "host_cache_mib", "quantization"):
            if key not in self.facts.settings and getattr(self.config, key) != ServerConfig.model_fields[key].default:
                raise UserError(f"server.{key} does not apply to {self.facts.name}: remove it.")
        if self.context > (self.config.cache_tokens or self.context):
            raise UserError(
                "The cache must hold one whole context: raise server.cache_tokens, or lower server.context."
            )
