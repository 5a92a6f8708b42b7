"""The table that `--dry-run` prints."""

from prefixbench.report.table import Table
from prefixbench.runner.dry_run import DryRun


def dry_run_table(name: str, found: DryRun) -> Table:
    header = ["Arm", "Conversations", "Requests", "Prompt tokens", "Longest prompt"]
    rows = []
    for size in found.arms:
        numbers = size.conversations, size.requests, size.prompt_tokens, size.longest_prompt_tokens
        rows.append([size.arm, *(f"{number:,}" for number in numbers)])
    caption = "Tokens are counted with the model's tokenizer and template."
    if found.is_estimate:
        caption = "Tokens are estimated, as the tokenizer is not at hand."
    return Table(f"Dry run of {name}: nothing is sent", header, rows, caption)
