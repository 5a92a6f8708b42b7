"""`run --dry-run`: the arms, requests and tokens of an experiment, with no server."""

from prefixbench.chat import request_tokens
from prefixbench.engines.base import DEFAULT_CONTEXT
from prefixbench.errors import UserError
from prefixbench.experiment import Experiment
from prefixbench.plan import plan_arm
from prefixbench.report.table import Table
from prefixbench.runner import server_groups
from prefixbench.server import checked_engine


async def dry_run(experiment: Experiment) -> tuple[Table, UserError | None]:
    """The table, and the reason why the run would be refused, if there is one."""
    rows, refusal, estimated = [], None, False
    repeats = experiment.config.repeats
    for config, arms in server_groups(experiment).values():
        engine = checked_engine(config)
        context = (config.context or DEFAULT_CONTEXT["cuda"]) if config.url else engine.context
        count = engine.prompter.count if engine.prompter else request_tokens
        estimated |= not engine.prompter
        for arm in arms:
            conversations = arm.workload.build()
            plan = await plan_arm(arm, conversations, context, count)
            longest = count(plan.longest[0])
            numbers = len(conversations), plan.requests * repeats, plan.prompt_tokens * repeats, longest
            rows.append([arm.name, *(f"{number:,}" for number in numbers)])
            if engine.prompter and longest + plan.longest[0].max_tokens > context:
                refusal = UserError(f"{arm.name} does not fit the context of {context:,} tokens: raise server.context.")
    how = (
        "estimated, as the tokenizer is not at hand" if estimated else "counted with the model's tokenizer and template"
    )
    header = ["Arm", "Conversations", "Requests", "Prompt tokens", "Longest prompt"]
    return Table(f"Dry run of {experiment.name}: nothing is sent", header, rows, f"Tokens are {how}."), refusal
