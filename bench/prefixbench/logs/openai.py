"""OpenAI-style requests and trajectories. One file may hold both, so each value is judged by itself."""

from typing import Any

from prefixbench.chat import CacheUse, Call, Json, Reply, Request
from prefixbench.logs.base import Format, Transcript, clean_message, clean_tools, seconds_of, with_usage

PROMPT_OPTIONS = (
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "reasoning_effort",
    "cache_salt",
    "lora",
    "lora_path",
    "extra_key",
    "add_generation_prompt",
    "continue_final_message",
    "documents",
)
ID_KEYS = ("conversation_id", "session_id", "thread_id")
REQUEST_KEYS = ("response", "stream", "max_tokens", "max_completion_tokens", "temperature")
HISTORY_KEYS = ("traj", "history", "messages", "trajectory")


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _body(value: Json) -> Json:
    return next((value[key] for key in ("body", "request", "request_body") if isinstance(value.get(key), dict)), value)


class OpenAi(Format):
    @staticmethod
    def claims(value: Json) -> bool:
        return any(_is_messages(_body(value).get(key)) for key in HISTORY_KEYS)

    def read(self, value: Json) -> None:
        body = _body(value)
        key = next((key for key in HISTORY_KEYS if _is_messages(body.get(key))), None)
        if key is None:
            raise ValueError("it has no chat messages")
        answered = str(body[key][-1].get("role")).lower() == "assistant" and not body.keys() & REQUEST_KEYS
        if key != "messages" or (body is value and (answered or value.keys() & {"info", "trajectory_format"})):
            self._trajectory(value, value[key])
        elif value.get("error"):
            self.log.counts["A request that had failed when it was logged is left out"] += 1
        else:
            self.log.calls.append(self._call(value, body))

    def _request(self, raw_messages: list[Any], body: Json) -> Request:
        if isinstance(body.get("system"), str):
            raw_messages = [{"role": "system", "content": body["system"]}, *raw_messages]
        messages = tuple(self.log.shared(message, clean_message) for message in raw_messages)
        # With emulated function calling, OpenHands logs tools that it describes in the prompt instead.
        tools = None if "raw_messages" in body else body.get("tools") or body.get("functions")
        options = {key: body[key] for key in PROMPT_OPTIONS if body.get(key) is not None}
        if not isinstance(options.get("chat_template_kwargs", {}), dict):
            raise ValueError("its chat_template_kwargs is not an object")
        cache: CacheUse = "bypass" if body.get("cache_prompt") is False else "use"
        return Request(messages, self.log.shared(tools or [], clean_tools), cache=cache, options=options)

    def _call(self, value: Json, body: Json) -> Call:
        settings = {**(value.get("model_parameters") or {}), **(value.get("kwargs") or {}), **body}
        request = self._request(body["messages"], settings)
        response = value["response"] if isinstance(value.get("response"), dict) else {}
        response = response.get("body") or response
        reply = with_usage(Reply(), response.get("usage") or value.get("usage") or response.get("raw_usage"))
        if written := (response.get("choices") or [{}])[0].get("message"):
            reply.message = clean_message({"role": "assistant", **written})
        reply.finish_reason = (response.get("choices") or [{}])[0].get("finish_reason")
        sent_s = seconds_of(value.get("startTime") or value.get("time") or value.get("timestamp"))
        if sent_s is not None and "latency_sec" in value:  # OpenHands stamps the end of the call
            reply.total_s = float(value["latency_sec"])
            sent_s -= reply.total_s
        for name, key in (("ttft_s", "completionStartTime"), ("total_s", "endTime")):
            if sent_s is not None and (moment_s := seconds_of(value.get(key))):
                setattr(reply, name, moment_s - sent_s)
            elif value.get(name) is not None:
                setattr(reply, name, float(value[name]))
        places = (value, body, *(each["metadata"] for each in (value, body) if isinstance(each.get("metadata"), dict)))
        conversation = next((str(p[key]) for p in places for key in ID_KEYS if p.get(key) is not None), "")
        context = (body.get("options") or body).get("num_ctx")
        model = f"{body.get('model') or ''} {context or ''}".strip()
        server = value.get("server") or self.log.server
        return Call(
            conversation, request, reply, sent_s, model=model, server=server, utc_offset_s=value.get("utc_offset_s")
        )

    def _trajectory(self, value: Json, raw_messages: list[Any]) -> None:
        parts = [str(value[key]) for key in ("id", "instance_id", "task_id", "trial") if value.get(key) is not None]
        raw_messages = [raw for raw in raw_messages if raw.get("role") != "exit"]  # mini-swe-agent's last word
        messages = list(map(clean_message, raw_messages))
        transcript = Transcript(self.log, "-".join([self.name, *parts]), clean_tools(value.get("tools")))
        if isinstance(value.get("system"), str):
            transcript.add({"role": "system", "content": value["system"]})
        for raw, message in zip(raw_messages, messages, strict=True):
            extra = raw.get("extra") or {}
            if raw.get("is_demo"):
                transcript.add(message)
            else:
                usage = raw.get("usage") or (extra.get("response") or {}).get("usage")
                transcript.take(message, raw.get("timestamp") or extra.get("timestamp"), usage)
        # SWE-agent's steps say how long each action took, and what was really sent for it.
        steps = value.get("trajectory") if "history" in value else None
        for number, (call, step) in enumerate(zip(transcript.calls, steps or (), strict=False)):
            if _is_messages(step.get("query")):
                call.request = self._request(step["query"], value)
            for following in transcript.calls[number + 1 : number + 2]:
                following.pause_s = float(step.get("execution_time") or 0)
        if not transcript.calls:
            self.log.calls.append(Call(transcript.id, Request(tuple(transcript.history), transcript.tools), Reply()))
        elif not transcript.tools:
            transcript.add_stand_in("trajectory")
