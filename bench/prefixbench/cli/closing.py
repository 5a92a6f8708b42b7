"""How a run ends: it writes its page, prints its verdict, and exits with 1 if an arm did not finish."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from prefixbench.cli.process import run_as_process
from prefixbench.core.waiting import waiting


def close(folder: Path, form: str | None = None) -> NoReturn:
    """Prints the whole report in the format `form`, or without one, a single screen."""
    from prefixbench.core.console import say

    with waiting("Writing the report"):
        from prefixbench.analysis.arm_summary import Status
        from prefixbench.report.formats import print_brief, print_reports
        from prefixbench.report.html import write_report

        report = write_report(folder)
    say(f"Report: {folder / 'report.html'}")
    if form:
        print_reports([report], form)
    else:
        print_brief(report, folder)
    sys.exit(any(arm.status not in (Status.OK, Status.SKIPPED) for arm in report.rows))


def close_afresh(folder: Path) -> NoReturn:
    """Closes the run in a new interpreter that replaces this one, so that its memory is free for the report."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(folder)])


if __name__ == "__main__":
    run_as_process(lambda: close(Path(sys.argv[1])))
