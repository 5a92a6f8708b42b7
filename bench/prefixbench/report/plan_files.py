"""Writes a plan's page, figure, JSON and config."""

from pathlib import Path

import yaml

from prefixbench.core.errors import UserError
from prefixbench.core.files import replace_file
from prefixbench.planner.result import Plan
from prefixbench.report.plan_page import curve_picture, plan_page
from prefixbench.report.plan_tables import plan_json

PAGE_FILE, FIGURE_FILE, JSON_FILE, CONFIG_FILE = "plan.html", "plan.svg", "plan.json", "check-plan.yaml"
CONFIG_HEADING = "# Checks a plan on the real server. Compare each case's cached share with the plan's curve.\n"


def write_plan(plan: Plan, folder: Path) -> None:
    picture, config = curve_picture(plan), CONFIG_HEADING + yaml.safe_dump(plan.config, sort_keys=False)
    texts = {PAGE_FILE: plan_page(plan, picture), JSON_FILE: plan_json(plan), CONFIG_FILE: config}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / FIGURE_FILE, picture.svg)
        for name, text in texts.items():
            replace_file(folder / name, text.encode())
    except OSError as error:
        raise UserError(f"Cannot write the plan into {folder} ({error.strerror}): give another --out.") from None
