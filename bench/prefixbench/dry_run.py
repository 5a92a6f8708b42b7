"""`run --dry-run`: the arms, requests and tokens of an experiment, with no server."""

from functools import partial

from prefixbench.chat import Conversation, Request, request_tokens
from prefixbench.engines.base import DEFAULT_CONTEXT
from prefixbench.errors import UserError
from prefixbench.experiment import Experiment
from prefixbench.models.prompter import Prompter
from prefixbench.replay import rehearse
from prefixbench.report.table import Table
from prefixbench.runner import server_groups
from prefixbench.server import checked_engine
from prefixbench.workloads import Workload


async def _counted(prompter: Prompter | None, request: Request) -> int | None:
    return prompter.count(request) if prompter else None


async def dry_run(experiment: Experiment, launching: bool = True) -> tuple[Table, UserError | None]:
    """The table, and the reason why the run would be refused, if there is one."""
    rows, refusal, estimated = [], None, False
    repeats = experiment.config.repeats
    for config, arms in server_groups(experiment, launching).values():
        engine = checked_engine(config, launching)
        context = (config.context or DEFAULT_CONTEXT["cuda"]) if config.url else engine.context
        count = engine.prompter.count if engine.prompter else request_tokens
        estimated |= not engine.prompter
        scripts: dict[Workload, list[list[Conversation]]] = {}
        count_tokens = partial(_counted, engine.prompter)
        for arm in arms:
            if arm.workload not in scripts:
                built = arm.workload.build_repeats(repeats)
                scripts[arm.workload] = [await arm.workload.fitted(each, context, count_tokens) for each in built]
            repeated = scripts[arm.workload]
            plans = [await rehearse(arm, repeat, each, context, count) for repeat, each in enumerate(repeated)]
            longest = max((plan.longest[0] for plan in plans), key=count)
            requests, prompt_tokens = sum(plan.requests for plan in plans), sum(plan.prompt_tokens for plan in plans)
            numbers = len(repeated[0]), requests, prompt_tokens, count(longest)
            rows.append([arm.name, *(f"{number:,}" for number in numbers)])
            if engine.prompter and count(longest) + longest.max_tokens > context:
                refusal = UserError(f"{arm.name} does not fit the context of {context:,} tokens: raise server.context.")
    how = (
        "estimated, as the tokenizer is not at hand" if estimated else "counted with the model's tokenizer and template"
    )
    header = ["Arm", "Conversations", "Requests", "Prompt tokens", "Longest prompt"]
    return Table(f"Dry run of {experiment.name}: nothing is sent", header, rows, f"Tokens are {how}."), refusal
