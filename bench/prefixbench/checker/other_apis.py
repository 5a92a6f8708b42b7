"""Writes a conversation of plain text in the two other APIs that agents speak."""

from prefixbench.core.messages import Json, split_system, text_of
from prefixbench.core.requests import Api, Request

OUTPUT_TOKENS = 2  # one can abort llama.cpp on a recurrent model
LEAST_RESPONSES_OUTPUT_TOKENS = 16  # OpenAI's lower limit


def body_in(api: Api, request: Request, model: str) -> Json:
    system, history = split_system(request.messages)
    instructions = "\n".join(map(text_of, system))
    if api == "messages":
        messages = [{"role": message["role"], "content": text_of(message)} for message in history]
        body: Json = {"system": instructions, "messages": messages, "max_tokens": OUTPUT_TOKENS}
    else:
        items = [_item(message["role"], text_of(message), place) for place, message in enumerate(history)]
        body = {"instructions": instructions, "input": items, "max_output_tokens": LEAST_RESPONSES_OUTPUT_TOKENS}
    filled = {key: value for key, value in body.items() if value}
    return {"model": model, "stream": True, **filled} | ({"store": False} if api == "responses" else {})


def _item(role: str, text: str, place: int) -> Json:
    if role == "user":
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": f"msg_{place}", "status": "completed", "role": role, "content": [part]}
