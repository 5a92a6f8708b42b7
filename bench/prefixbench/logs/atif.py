"""The Agent Trajectory Interchange Format."""

from typing import Any

from prefixbench.core.messages import Json, Message, split_system, tool_result
from prefixbench.logs.base import Format, clean_tools
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.parts import as_text, content_of, function_call, image_part, parts_of, text_part


class Atif(Format):
    @staticmethod
    def claims(value: Json) -> bool:
        return str(value.get("schema_version")).upper().startswith("ATIF")

    def read(self, value: Json) -> None:
        name = str(value.get("trajectory_id") or value.get("session_id") or self.name)
        transcript = Transcript(self.log, name, clean_tools((value.get("agent") or {}).get("tool_definitions")))
        for step in value["steps"]:
            self._step(step, transcript)
        if not transcript.tools:
            transcript.add_stand_in("atif")
        if value.get("continued_trajectory_ref"):
            self.log.counts["A trajectory goes on in another file, which is read only if the path includes it"] += 1
        for nested in value.get("subagent_trajectories") or ():
            self.read(nested)

    def _step(self, step: Json, transcript: Transcript) -> None:
        source, text, time = step["source"].lower(), _content(step.get("message")), step.get("timestamp")
        results = (step.get("observation") or {}).get("results") or []
        calls = [
            function_call(c["tool_call_id"], c["function_name"], c.get("arguments"))
            for c in step.get("tool_calls") or ()
        ]
        system, history = split_system(transcript.history)
        if source == "agent":
            message: Message = {"role": "assistant", "content": text}
            if calls:
                message["tool_calls"] = calls
            if step.get("reasoning_content"):
                message["reasoning_content"] = as_text(step["reasoning_content"])
            if step.get("is_copied_context") or step.get("llm_call_count") == 0:
                transcript.add(message, time)
            else:
                transcript.take(message, time, step.get("metrics"))
        elif source == "system" and _replaces_history(step, results):
            transcript.history = system
        else:  # many templates refuse a late system message
            transcript.add({"role": "system" if source == "system" and not history else "user", "content": text}, time)
        unanswered = [call["id"] for call in calls]
        loose: list[Message] = []
        for result in results:
            call_id = result.get("source_call_id") or next(iter(unanswered), "")
            if call_id in unanswered:
                unanswered.remove(call_id)
                transcript.add(tool_result(call_id, "") | {"content": _content(result.get("content"))})
            elif result.get("content"):
                loose.append({"role": "user", "content": _content(result["content"])})
        for message in (*(tool_result(call_id, "") for call_id in unanswered), *loose):
            transcript.add(message)


def _content(content: Any) -> str | list[Json]:
    return content_of(list(map(_part, parts_of(content))), "\n")


def _part(part: Json) -> Json:
    """An image in a file beside the trajectory is known by its path."""
    if "text" in part:
        return text_part(part["text"])
    path = str((part.get("source") or {}).get("path", ""))
    return image_part(path) if path.startswith("data:") else text_part(f"[image {path}]")


def _replaces_history(step: Json, results: list[Json]) -> bool:
    if managed := (step.get("extra") or {}).get("context_management"):
        return bool(managed.get("boundary") == "replace")
    return "summar" in str(step.get("message")).lower() and any("subagent_trajectory_ref" in each for each in results)
