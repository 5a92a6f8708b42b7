"""`run --dry-run`: the arms, requests and tokens of an experiment, with no server."""

from dataclasses import dataclass
from functools import partial

from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.requests import Request
from prefixbench.engines.setup import DEFAULT_CONTEXT, Setup
from prefixbench.models.defaults import original_of
from prefixbench.models.prompter import Prompter
from prefixbench.runner.experiment import Experiment
from prefixbench.runner.loop import rehearse
from prefixbench.runner.preparation import build_scripts, require_replayable, server_groups
from prefixbench.workloads import Workload


@dataclass(frozen=True)
class ArmSize:
    arm: str
    conversations: int
    requests: int
    prompt_tokens: int
    longest_prompt_tokens: int


@dataclass(frozen=True)
class DryRun:
    arms: list[ArmSize]
    is_estimate: bool  # the tokenizer is not at hand
    refusal: UserError | None  # why the run would be refused


async def _counted(prompter: Prompter | None, request: Request) -> int | None:
    return prompter.count(request) if prompter else None


async def dry_run(experiment: Experiment, launching: bool = True) -> DryRun:
    require_replayable(experiment, "counted in advance")
    rows, refusal, estimated = [], None, False
    repeats = experiment.config.repeats
    built = build_scripts(experiment, say)
    for config, arms in server_groups(experiment, built, launching).values():
        context, prompter = config.context or DEFAULT_CONTEXT["cuda"], None
        if not config.url:
            setup = Setup(config)
            without_weights = Setup(config.model_copy(update={"model": original_of(setup.model_name)}))
            context, prompter = setup.context, without_weights.prompter
        count = prompter.count if prompter else request_tokens
        estimated |= not prompter
        scripts: dict[Workload, list[list[Conversation]]] = {}
        count_tokens = partial(_counted, prompter)
        for arm in arms:
            if arm.workload not in scripts:
                unfitted = [list(built[arm.workload, repeat]) for repeat in range(repeats)]
                scripts[arm.workload] = [await arm.workload.fitted(each, context, count_tokens) for each in unfitted]
            repeated = scripts[arm.workload]
            rehearsals = [await rehearse(arm, repeat, each, context, count) for repeat, each in enumerate(repeated)]
            longest = max((rehearsal.longest[0] for rehearsal in rehearsals), key=count)
            requests = sum(rehearsal.requests for rehearsal in rehearsals)
            prompt_tokens = sum(rehearsal.prompt_tokens for rehearsal in rehearsals)
            rows.append(ArmSize(arm.name, len(repeated[0]), requests, prompt_tokens, count(longest)))
            if prompter and count(longest) + longest.max_tokens > context:
                refusal = UserError(f"{arm.name} does not fit the context of {context:,} tokens: raise server.context.")
    return DryRun(rows, estimated, refusal)
