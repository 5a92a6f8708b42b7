"""What the agent and the model would do in one turn of a script."""

from collections.abc import Sequence
from dataclasses import replace

from prefixbench.core.archive import RECOVERY
from prefixbench.core.conversations import Conversation, Need, Turn
from prefixbench.core.estimate import MESSAGE_FRAME_TOKENS, message_tokens
from prefixbench.core.messages import Message, tool_call, tool_result
from prefixbench.core.requests import Request, ScriptedReply
from prefixbench.runner.retention import prompt_text
from prefixbench.runner.session import Session
from prefixbench.strategies import Host, Strategy
from prefixbench.strategies.events import EventKind, EventPath

MOST_LOOKUPS = 3  # a re-read can itself come back shortened


def agent_request(conversation: Conversation, turn: Turn, history: Sequence[Message], strategy: Strategy) -> Request:
    """Gives what the strategy starts from. On a log, that is what the agent really sent."""
    if turn.recorded and not strategy.mends_agent:
        return turn.recorded.request
    system = conversation.system if turn.system is None else turn.system
    if turn.recorded:
        return replace(turn.recorded.request, messages=[*system, *history])
    return Request([*system, *history], conversation.tools)


def script_of(turn: Turn) -> ScriptedReply | None:
    """Gives the reply as the model wrote it, which a log may know to differ from what the agent sent back."""
    if not turn.recorded:
        return ScriptedReply(turn.reply) if turn.reply else None
    logged = turn.recorded.reply
    has_text = message_tokens(logged.message) > MESSAGE_FRAME_TOKENS
    message = turn.reply if turn.reply and not has_text else logged.message
    return ScriptedReply(message, logged.finish_reason == "length", logged.output_tokens, turn.matched_tokens)


def output_tokens(session: Session, script: ScriptedReply | None) -> int:
    """A turn generates one token, unless requests overlap: then its decoding is part of the load."""
    if not script or not session.arm_pass.arm.load.overlapping:
        return 1
    tokens = script.output_tokens or message_tokens(script.message) - MESSAGE_FRAME_TOKENS
    return max(1, min(tokens, session.host.reply_tokens))


def lookup(need: Need, request: Request, host: Host, call_id: str) -> tuple[Message, Message]:
    """Gives the call and result that fetch a lost detail: a recovery if the prompt shows the key, else a re-read."""
    text = prompt_text(request)
    key = next((key for key, original in host.archive.items() if need.detail in original and key in text), None)
    if key and any(tool["function"]["name"] == RECOVERY for tool in request.tools):
        host.note(EventKind.LOOKUP, EventPath.RECOVERY, None, 0)
        return tool_call(call_id, RECOVERY, {"key": key}), tool_result(call_id, host.archive.recover({"key": key}))
    host.note(EventKind.LOOKUP, EventPath.RE_READ, None, 0)
    return tool_call(call_id, need.tool, need.arguments), tool_result(call_id, need.output)
