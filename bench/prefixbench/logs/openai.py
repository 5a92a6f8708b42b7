"""Requests in any of the three APIs, and OpenAI-style trajectories. Each value of a file is judged by itself."""

from typing import Any, cast, get_args

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Call, Reply, Request
from prefixbench.logs.base import FAILED, Format, clean_message, clean_tools, digest, seconds_of, with_usage
from prefixbench.logs.other_apis import chat_choice, chat_request, kept_body, store_response
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.convert import api_of, cache_use, session_of
from prefixbench.wire.requests.parts import cache_options

APIS = get_args(Api)
ID_KEYS = ("conversation_id", "session_id", "thread_id")
BODY_KEYS = ("body", "request", "request_body")
# With one of these, a last assistant message is the start of the reply, and not the end of a trajectory.
REQUEST_KEYS = """response stream max_tokens max_completion_tokens temperature top_p stop response_format
continue_final_message add_generation_prompt cache_prompt""".split()
SESSION_KEYS = ("info", "trajectory_format", "system_prompt")
HISTORY_KEYS = ("traj", "history", "messages", "trajectory")


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _body(value: Json) -> Json:
    """Gives the request in a logged call, which may be wrapped twice."""
    for _ in range(2):
        for key in BODY_KEYS:
            if isinstance(value.get(key), dict):
                value = value[key]
                break
    return value


def _response(value: Json) -> Json:
    response: Json = value["response"] if isinstance(value.get("response"), dict) else {}
    return response.get("body") or response


def _api(value: Json, body: Json) -> Api | None:
    if value.get("api") in APIS:
        return cast(Api, value["api"])
    if str(value.get("url")).endswith("/embeddings"):
        return None
    return "messages" if _response(value).get("type") == "message" else api_of(body)


def _is_trajectory(value: Json) -> bool:
    """Tells whether a value with messages at its top is a whole conversation, and not one request."""
    last = value["messages"][-1]
    is_prefill = value.keys() & REQUEST_KEYS or last.get("prefix") or last.get("partial")
    answered = str(last.get("role")).lower() == "assistant" and not is_prefill
    return answered or bool(value.keys() & SESSION_KEYS) or isinstance(value.get("session"), dict)


class OpenAi(Format):
    @staticmethod
    def claims(value: Json) -> bool:
        body = _body(value)
        return any(_is_messages(body.get(key)) for key in HISTORY_KEYS) or _api(value, body) == "responses"

    def read(self, value: Json) -> None:
        body = _body(value)
        key = next((key for key in HISTORY_KEYS if _is_messages(body.get(key))), None)
        if key and (key != "messages" or (body is value and _is_trajectory(value))):
            self._trajectory(value, value[key])
            return
        api = _api(value, body)
        if api is None or (api != "responses" and key is None):
            raise ValueError("it has no chat messages")
        if value.get("error") or _response(value).get("error"):
            self.log.counts[FAILED] += 1
        else:
            self._add_call(value, body, api)

    def _request(self, raw_messages: list[Any], body: Json) -> Request:
        if body.get("system"):
            raw_messages = [{"role": "system", "content": body["system"]}, *raw_messages]
        messages = tuple(map(self.log.message, raw_messages))
        # With emulated function calling, OpenHands logs tools that it describes in the prompt instead.
        raw_tools = None if "raw_messages" in body else body.get("tools") or body.get("functions")
        tools = self.log.shared(raw_tools or [], clean_tools)
        return Request(messages, tools, cache=cache_use(body), options=cache_options(body))

    def _add_call(self, value: Json, body: Json, api: Api) -> None:
        server = value["server"] if isinstance(value.get("server"), str) else self.log.server
        settings = {**(value.get("model_parameters") or {}), **(value.get("kwargs") or {}), **body}
        settings |= settings.get("extra_body") or {}  # a client library sends these as fields of the body
        if api == "chat":
            kept, request = None, self._request(body["messages"], settings)
        else:
            kept = kept_body(settings, self.log)
            request = chat_request(kept, api, server, self.log)
        reply, sent_s = _reply(value)
        places = (value, body, *(each["metadata"] for each in (value, body) if isinstance(each.get("metadata"), dict)))
        named = (str(place[key]) for place in places for key in ID_KEYS if place.get(key) is not None)
        conversation = next(named, None) or session_of(body, api) or ""
        context = (body.get("options") or body).get("num_ctx")
        model = f"{body.get('model') or ''} {context or ''}".strip()
        call = Call(conversation, request, reply, sent_s, model=model, api=api, server=server, body=kept)
        if value.get("strategy") and value.get("kind") not in (None, "turn", "recovery"):
            call.kind = "side"  # the proxy's own request
        if value.get("utc_offset_s") is not None:
            call.utc_offset_s = float(value["utc_offset_s"])
        if kept and api == "responses":
            store_response(kept, _response(value), reply.message, self.log)
        self.log.calls.append(call)
        if sent_s is not None or _response(value).get("id"):  # without either, an equal request may be a retry
            prompt = hash((*map(id, request.messages), id(request.tools)))
            rest = digest([request.options, request.cache, reply, _response(value).get("id")])
            self.log.identify(call, (sent_s, conversation, model, prompt, rest))

    def _trajectory(self, value: Json, raw_messages: list[Any]) -> None:
        parts = [str(value[key]) for key in ("id", "instance_id", "task_id", "trial") if value.get(key) is not None]
        raw_messages = [raw for raw in raw_messages if raw.get("role") != "exit"]  # mini-swe-agent's last word
        # Hermes Agent keeps the messages that it took out of the history, but not the requests that held them.
        self.log.note_unread("an inactive message" for raw in raw_messages if raw.get("active") == 0)
        raw_messages = [raw for raw in raw_messages if raw.get("active") != 0]
        messages = list(map(clean_message, raw_messages))
        transcript = Transcript(self.log, "-".join([self.name, *parts]), clean_tools(value.get("tools")))
        session = value["session"] if isinstance(value.get("session"), dict) else value
        if value.get("system"):
            transcript.add(clean_message({"role": "system", "content": value["system"]}))
        elif session.get("system_prompt") and not any(message["role"] == "system" for message in messages[:1]):
            transcript.add(clean_message({"role": "system", "content": session["system_prompt"]}))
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


def _reply(value: Json) -> tuple[Reply, float | None]:
    """Gives the reply of a logged call, and the time at which its request was sent."""
    response = _response(value)
    usage = response.get("usage") or value.get("usage") or response.get("raw_usage")
    reply, choice = with_usage(Reply(), usage), chat_choice(response)
    if choice.get("message"):
        reply.message = clean_message({"role": "assistant", **choice["message"]})
    reply.finish_reason = str(choice["finish_reason"]) if choice.get("finish_reason") else None
    sent_s = seconds_of(value.get("startTime") or value.get("time") or value.get("timestamp"))
    if sent_s is not None and "latency_sec" in value:  # OpenHands stamps the end of the call
        reply.total_s = float(value["latency_sec"])
        sent_s -= reply.total_s
    for name, key in (("ttft_s", "completionStartTime"), ("total_s", "endTime")):
        if sent_s is not None and (moment_s := seconds_of(value.get(key))):
            setattr(reply, name, moment_s - sent_s)
        elif value.get(name) is not None:
            setattr(reply, name, float(value[name]))
    return reply, sent_s
