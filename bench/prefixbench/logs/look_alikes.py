"""Files that resemble a log, but do not hold what the model was sent."""

from prefixbench.core.messages import Json

USE_RECORD = "log the agent's requests with `prefixbench record`"
LOOK_ALIKES = (
    ({"messages_display"}, "its conversations are flattened text, with no messages"),
    ({"input", "output", "session_id"}, "it is an LMCache trace, whose prompts are flattened text, with no messages"),
    (
        {"thread_id", "type"},
        "it is the event stream of `codex exec --json`, which has no prompts; use the rollout file",
    ),
    ({"hash_ids"}, "it is a trace of block hashes, which `simulate` and workload.path take as one file"),
    ({"custom_id", "response"}, "it holds a batch's results, not its requests"),
    ({"source", "action"}, "it is an OpenHands event stream, not what the model saw; use the completion logs"),
    ({"prompt"}, "its prompts are flattened text, with no messages"),
)
# Keys that give away an agent's own file, in a value or in its first message.
AGENT_KEYS = (
    ({"sessionID"}, "opencode"),
    ({"projectID", "time"}, "opencode"),
    ({"info", "parts"}, "opencode"),
    ({"sessionId", "projectHash"}, "Gemini CLI or Qwen Code"),
    ({"sessionId", "messageId", "message"}, "Gemini CLI or Qwen Code"),
    ({"role", "parts"}, "Gemini CLI, Qwen Code or a similar agent"),
    ({"ts", "say"}, "Cline or a fork of it"),
    ({"ts", "ask"}, "Cline or a fork of it"),
    ({"sessionId", "workspaceDirectory"}, "Continue"),
    ({"message", "contextItems"}, "Continue"),
    ({"working_dir", "message_count"}, "Goose"),
    ({"role", "message"}, "Cursor or a similar agent"),
)


def unknown_format(values: list[Json]) -> str:
    """Says why values that no format claims cannot be imported."""
    known = (cause for value in values for keys, cause in LOOK_ALIKES if keys <= value.keys())
    return next(known, f"it is in no known log format; {USE_RECORD}")


def agents_own_file(value: Json) -> str | None:
    """Gives the cause of a refusal if a value is from the file in which another agent keeps its sessions."""
    agent = _agent(value)
    return agent and f"it is a session file of {agent}, which lacks parts of the prompts; {USE_RECORD}"


def _agent(value: Json) -> str | None:
    lists = [value[key] for key in ("messages", "history", "traj") if isinstance(value.get(key), list)]
    places = [value, value.get("message"), *(each[0] for each in lists if each)]
    for place in places:
        # A plain message or a logged request may have such keys among its own.
        if isinstance(place, dict) and not place.keys() & {"content", "request", "body", "model_parameters"}:
            for keys, agent in AGENT_KEYS:
                if keys <= place.keys():
                    return agent
    first = str(value["traj"][:1]) if isinstance(value.get("traj"), list) else ""
    if "<environment_details>" in first and "'system'" not in first:
        return "Cline or a fork of it"
    if str(value.get("role")).startswith("_"):
        return "Kimi CLI"
    return None
