"""ShareGPT, with the tool turns of LLaMA-Factory and Hermes Agent."""

import json

from prefixbench.core.messages import Json, Message, tool_result
from prefixbench.logs.base import Format, clean_tools
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.parts import as_text, function_call

ROLES = {"human": "user", "user": "user", "gpt": "assistant", "chatgpt": "assistant", "assistant": "assistant"}
ROLES |= {"bard": "assistant", "bing": "assistant", "system": "system"}


class ShareGpt(Format):
    @staticmethod
    def claims(value: Json) -> bool:
        turns = value.get("conversations")
        return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict) and "from" in turns[0]

    def read(self, value: Json) -> None:
        messages: list[Message] = (
            [{"role": "system", "content": as_text(value["system"])}] if value.get("system") else []
        )
        unanswered: list[str] = []
        for number, turn in enumerate(value["conversations"]):
            source, text = turn["from"].lower(), as_text(turn["value"])
            if source == "function_call":
                called = json.loads(text)
                calls = [
                    function_call(f"c{number:05}{n:03}", call["name"], call.get("arguments"))
                    for n, call in enumerate(called if isinstance(called, list) else [called])
                ]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
                unanswered = [call["id"] for call in calls]
            elif source in ("observation", "tool"):
                # One observation answers all calls. Hermes writes its calls as text, so its results stay text too.
                results = [tool_result(call_id, "" if n else text) for n, call_id in enumerate(unanswered)]
                messages += results or [{"role": "user", "content": text}]
                unanswered = []
            elif source in ROLES:
                messages.append({"role": ROLES[source], "content": text})
            else:
                raise ValueError(f"'{source[:30]}' is not a known speaker")
        name = f"{self.name}-{value['id']}" if "id" in value else self.name
        transcript = Transcript(self.log, name, clean_tools(value.get("tools")))
        for message in messages:
            transcript.take(message)
        if not transcript.calls:
            raise ValueError("it has no reply to a message")
