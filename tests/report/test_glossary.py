import re
from pathlib import Path

from prefixbench.core.causes import Cause, ServerCause
from prefixbench.report import glossary
from prefixbench.report.phrases import capitalised
from prefixbench.strategies import COMBINATIONS, STRATEGIES


def test_every_strategy_and_cause_is_explained():
    assert {*STRATEGIES, *COMBINATIONS} == glossary.STRATEGIES.keys()
    assert {*Cause, *ServerCause} == glossary.CAUSES.keys()


def test_the_manual_agrees_with_the_page():
    text = (Path(__file__).parents[2] / "docs/glossary.md").read_text()
    documented = dict(re.findall(r"^\| `?([^|`]+)`? \| (.+) \|$(?!\n\|-)", text, re.MULTILINE))
    shown = glossary.TERMS | glossary.WORKLOADS | {name: words.does for name, words in glossary.STRATEGIES.items()}
    assert documented == {name: capitalised(meaning) for name, meaning in shown.items()}
