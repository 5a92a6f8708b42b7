"""Runs one task of the user's own agent: through the proxy with the arm's strategy, and then its check."""

import os
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from prefixbench.core.conversations import AgentTask
from prefixbench.core.errors import RunError
from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.proxy.exchange import Outcome
from prefixbench.proxy.journal import Note
from prefixbench.proxy.server import Proxy, proxying
from prefixbench.results.lines import Event, Prompt, Record, TaskOutput, TaskScore
from prefixbench.results.prompts import packed
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.shell import Ended, run_shell
from prefixbench.servers.fleet import Fleet
from prefixbench.servers.server import Server, with_nonce
from prefixbench.strategies import Host, Part, Strategy, StrategySpec

# The agent gets these in place of the user's keys. The proxy adds the server's own.
DUMMY_KEYS = {"OPENAI_API_KEY": "prefixbench", "ANTHROPIC_API_KEY": "prefixbench"}
UNSTREAMED_WARNING = "The agent does not stream, so its wait runs to the end of each reply, and TTFT is unknown."
_REPLY_FIELDS = ("prompt_tokens", "cached_tokens", "output_tokens", "ttft_s", "total_s")


@dataclass
class _Marked(Strategy):
    """Keeps a task apart from all earlier ones, on a server that can be neither reset nor salted."""

    nonce: str

    async def prepare(self, request: Request, host: Host) -> Request:
        return with_nonce(request, self.nonce)


async def run_task(arm_pass: Pass, name: str, task: AgentTask) -> None:
    assert isinstance(arm_pass.backend, Fleet), "only a live server can answer an agent"
    server = arm_pass.backend.servers[0]
    if server.nonce:  # the prompts are stored with it, and the ledger would add another
        arm_pass.tally.keeps_lines = False
    recorder = _TaskRecorder(arm_pass, server, name)
    key = os.environ.get(server.config.api_key_env, "").strip() if server.config.url else ""
    with tempfile.TemporaryDirectory(prefix="prefixbench-", ignore_cleanup_errors=True) as scratch:
        folder = await _prepared_folder(Path(scratch) / "work", name, task)
        async with proxying(
            server.url,
            _strategy(arm_pass, server),
            context_tokens=server.context,
            extra_body=_extra_body(server),
            extra_headers={"Authorization": f"Bearer {key}", "x-api-key": key} if key else None,
            on_outcome=recorder.add_outcome,
            on_note=recorder.add_note,
        ) as proxy:
            began_at = time.perf_counter()
            agent = await run_shell(task.command, folder, _agent_env(proxy, server, task), task.time_limit_s)
            duration_s = time.perf_counter() - began_at
            recorder.agent_has_ended = True
        check = Ended(None, "")
        if agent.status is not None:
            check = await run_shell(task.check, folder, dict(os.environ), task.time_limit_s)
    place: Json = {**arm_pass.place, "conversation": name}
    arm_pass.write(TaskOutput(**place, agent=agent.output, check=check.output))
    if not recorder.turns:
        raise RunError(f"The agent sent no request to $PREFIXBENCH_URL in the task {name}: see text/task_output.jsonl.")
    arm_pass.write(
        TaskScore(**place, solved=check.status == 0, timed_out=agent.status is None, duration_s=round(duration_s, 3))
    )
    arm_pass.on_turn()


async def _prepared_folder(folder: Path, name: str, task: AgentTask) -> Path:
    if task.folder:
        try:
            shutil.copytree(task.folder, folder, symlinks=True)
        except OSError:
            raise RunError(f"The folder of the task {name} holds a file that cannot be read or copied.") from None
    else:
        folder.mkdir()
    if task.setup and (await run_shell(task.setup, folder, dict(os.environ), task.time_limit_s)).status != 0:
        raise RunError(f"The setup command of the task {name} failed.")
    return folder


def _strategy(arm_pass: Pass, server: Server) -> StrategySpec:
    spec = arm_pass.arm.strategy
    if server.nonce is None:
        return spec
    return replace(spec, parts=(*spec.parts, Part(_Marked, {"nonce": server.nonce})))


def _extra_body(server: Server) -> Json:
    fields = {key: value for key, value in server.config.extra_body.items() if value is not None}
    return fields | ({"cache_salt": server.salt} if server.salt else {})


def _agent_env(proxy: Proxy, server: Server, task: AgentTask) -> dict[str, str]:
    """The task's text travels in a variable, so the shell never reads it as a command."""
    env = {name: value for name, value in os.environ.items() if name != server.config.api_key_env}
    env |= dict.fromkeys(("PREFIXBENCH_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE"), proxy.url)
    env |= {"ANTHROPIC_BASE_URL": proxy.root, "PREFIXBENCH_MODEL": server.served_name, "PREFIXBENCH_TASK": task.prompt}
    return env | DUMMY_KEYS


class _TaskRecorder:
    """Writes what the proxy tells of a task as lines of the run. The whole task is one conversation there."""

    def __init__(self, arm_pass: Pass, server: Server, name: str) -> None:
        self._pass, self._server = arm_pass, server
        self._place: Json = {**arm_pass.place, "conversation": name}
        self._previous: Request | None = None
        self.turns = 0
        self.agent_has_ended = False

    def add_outcome(self, outcome: Outcome) -> None:
        arm_pass, reply = self._pass, outcome.reply
        if self._server.omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
            reply = replace(reply, cached_tokens=0)
        self._server.sums.add(reply)
        # A request that the time limit cut off is no fault of the server's. Other errors may quote the prompt.
        is_abandoned = reply.abandoned or bool(reply.error and self.agent_has_ended)
        error = reply.error.partition(": ")[0] if reply.error and not is_abandoned else None
        fields: Json = {name: getattr(reply, name) for name in _REPLY_FIELDS}
        if outcome.kind != "turn" and not outcome.background:
            fields["held_s"] = reply.total_s
        if outcome.kind == "turn" and not error and reply.ttft_s is None:
            fields["is_streamed"] = False
            if not is_abandoned:
                arm_pass.warn(UNSTREAMED_WARNING)
        number = next(arm_pass.numbers)
        if outcome.request:
            arm_pass.write(Prompt(**self._place, number=number, **packed(outcome.request, self._previous)))
            self._previous = outcome.request
        arm_pass.write(
            Record(
                **self._place,
                **fields,
                strategy=arm_pass.arm.strategy.name,
                number=number,
                round=arm_pass.round,
                turn=self.turns,
                kind=outcome.kind,
                status="error" if error else "ok",
                error=error,
                background=outcome.background,
                abandoned=is_abandoned,
                sent_s=round(arm_pass.elapsed_s - (time.perf_counter() - outcome.sent_at), 6),
                compute_s=round(outcome.compute_s, 6),
            )
        )
        self._judge_strategy(outcome)
        if outcome.kind == "turn":
            self.turns += 1

    def _judge_strategy(self, outcome: Outcome) -> None:
        result = self._pass.result
        if self._server.nonce:  # which changes every request
            result.acted = None
        elif outcome.changed or outcome.kind != "turn":
            result.acted = True
        if outcome.fault:
            self._pass.warn("The strategy could not be applied to some requests, which went on unchanged.")

    def add_note(self, note: Note) -> None:
        fields: Json = {"kind": note.kind, "path": note.path, "reason": note.reason, "freed_tokens": note.freed_tokens}
        self._pass.write(Event(**self._place, **fields, turn=self.turns))
