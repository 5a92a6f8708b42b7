"""The pieces of a chat request that both conversions build."""

import json
from typing import Any

from prefixbench.core.messages import FunctionCall, Json, ToolCall

# The fields of a chat body that shape the prompt or decide which cache it meets. A replay sends them again, so this
# list must never hold a credential or a slot.
CACHE_OPTIONS = """tool_choice parallel_tool_calls response_format chat_template chat_template_kwargs documents
add_generation_prompt continue_final_message add_special_tokens truncate_prompt_tokens mm_processor_kwargs
reasoning_effort reasoning_format enable_thinking cache_salt extra_key lora lora_path n_cache_reuse""".split()


def cache_options(body: Json, keys: list[str] = CACHE_OPTIONS) -> Json:
    options = {key: body[key] for key in keys if body.get(key) is not None}
    if not isinstance(options.get("chat_template_kwargs", {}), dict):
        raise ValueError("its chat_template_kwargs is not an object")
    return options


def with_thinking(options: Json, enabled: bool) -> Json:
    """Switches reasoning on or off in the template, unless the request does so itself."""
    return options | {"chat_template_kwargs": {"enable_thinking": enabled, **options.get("chat_template_kwargs", {})}}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_part(text: Any) -> Json:
    return {"type": "text", "text": as_text(text)}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def inline_image_part(media_type: str | None, base64: str) -> Json:
    return image_part(f"data:{media_type or 'image/png'};base64,{base64}")


def parts_of(content: Any) -> list[Json]:
    """Gives content as a list, since every API lets a string stand for one text part."""
    if isinstance(content, list):
        return [text_part(part) if isinstance(part, str) else part for part in content]
    return [text_part(content)] if content else []


def content_of(parts: list[Json], separator: str | None = None) -> str | list[Json]:
    """Gives a lone text as a string. With a separator, several texts become one too."""
    only_text = all(part["type"] == "text" for part in parts)
    if only_text and (len(parts) <= 1 or separator is not None):
        return (separator or "").join(part["text"] for part in parts)
    return parts


def function_call(call_id: object, name: object, arguments: Any) -> ToolCall:
    function = FunctionCall(name=str(name), arguments=as_text({} if arguments is None else arguments))
    return {"id": str(call_id), "type": "function", "function": function}


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
