"""Reads YAML, and refuses a document that is ambiguous or would exhaust the memory."""

from typing import Any

import yaml

from prefixbench.core.errors import UserError

MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 100_000
MAX_CONFIG_CHARS = 16 << 20  # with each alias written out


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Like yaml.safe_load, but a repeated key is an error, and so is a document that would exhaust memory."""
    try:
        pending = [(node, 0)] if (node := yaml.compose(text, yaml.SafeLoader)) else []
        chars = 0
        for _ in range(MAX_CONFIG_VALUES):
            if not pending:
                return yaml.safe_load(text)
            node, depth = pending.pop()
            if depth > MAX_CONFIG_DEPTH:
                break
            if isinstance(node, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in node.value]
            elif isinstance(node, yaml.MappingNode):
                _refuse_repeats([key for key, _ in node.value], origin)
                pending += [(child, depth + 1) for pair in node.value for child in pair]
            else:
                chars += len(node.value)
                if chars > MAX_CONFIG_CHARS:
                    raise UserError(f"{origin} has more than {MAX_CONFIG_CHARS >> 20} MiB of text, with its aliases.")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not readable text: save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{origin}: not valid YAML ({error}).") from None
    except RecursionError:
        pass
    raise UserError(f"{origin} has more than {MAX_CONFIG_DEPTH} levels or {MAX_CONFIG_VALUES:,} values.")


def _refuse_repeats(keys: list[yaml.Node], origin: str) -> None:
    seen = set()
    for key in keys:
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{origin}, line {key.start_mark.line + 1}: a key must be a name, not a list or mapping.")
        if (name := str(key.value)) in seen:
            raise UserError(f"{origin}, line {key.start_mark.line + 1}: '{name}' is set twice; keep one.")
        seen.add(name)
