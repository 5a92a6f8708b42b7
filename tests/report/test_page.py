import io
import json
import os
import re
import shutil
import subprocess
from contextlib import redirect_stdout, suppress
from html import escape, unescape
from itertools import product
from xml.etree import ElementTree

import pytest

import prefixbench
from helpers import simulate
from prefixbench.cli.arguments import parser
from prefixbench.core.messages import user
from prefixbench.report.content import run_report
from prefixbench.report.html import write_report
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.style import looks_by_name
from prefixbench.report.words import _merged
from prefixbench.report.worst_misses import MOST_MISSES, left_out, worst_misses

BROWSER = next(filter(None, map(shutil.which, ("chromium-headless-shell", "google-chrome", "chromium"))), None)
WIDTHS = (390, 1280)
PAPERS = {"light": "rgb(255, 255, 255)", "dark": "rgb(23, 23, 28)"}
# A frame gives the page its colour scheme and its width, as a headless window cannot be as narrow as a phone.
INSPECT = """
function inspect(frame) {
  const page = frame.contentDocument, broken = [];
  const texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
      const range = page.createRange();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
    }
  }
  const name = page.querySelector("tbody th"), left = name.getBoundingClientRect().left;
  name.closest(".wide").scrollLeft = 1000;
  return {
    broken,
    sideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    name_moved: name.getBoundingClientRect().left != left,
    images_shown: [...page.images].every(image => image.naturalWidth > 0),
    paper: getComputedStyle(page.body).backgroundColor,
  };
}
onload = () => { document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(inspect)) };
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = {"server": {"model": "weightless"}, "workload": {"conversations": 3, "turns": 3}}
    config["strategies"] = ["correct", "dynamic_system", "dynamic_profile+shuffled_tools"]
    run = simulate(tmp_path_factory.mktemp("page"), config)
    write_report(run.folder)
    return run.folder


def test_a_simulated_weightless_run_says_so_and_leads_with_tokens(folder):
    page = (folder / "report.html").read_text()
    assert 'class="banner">Simulated' in page
    alts = re.findall(r'<img alt="([^"]*)"', page)
    assert alts[0].startswith("Simulated. Uncached tokens")
    assert all(re.search(r"correct.* \d", alt) for alt in alts if "Where the" not in alt)
    assert run_report(prefixbench.load(folder)).tables[0].header[-1] == "Verdict\non tokens"
    assert re.findall(r'href="#([^"]+)"', page) == re.findall(r'<h2 id="([^"]+)"', page)
    for figure in (folder / "figures").iterdir():
        assert "prefers-color-scheme: dark" in "".join(ElementTree.parse(figure).getroot().itertext())


@pytest.fixture(scope="module")
def pages(folder):
    """Gives the page of each command."""

    def body(time, *more):
        return {"messages": [{"role": "system", "content": f"<b>It is {time}."}, user("Hello there. " * 40), *more]}

    log = folder.parent / "log.jsonl"
    lines = [body("10:01"), body("10:02", {"role": "assistant", "content": "Hello"}, user("More"))]
    log.write_text("\n".join(map(json.dumps, lines)))
    plan = [log, "--server", "vllm", "--model", "weightless", "--memory-gb", 1.4, "--out", folder.parent / "plan"]
    found = {"run": (folder / "report.html").read_text()}
    for command in (["explain", log], ["check", "--model", "weightless"], ["plan", *plan]):
        args = parser().parse_args([*map(str, command), "--format", "html"])
        with redirect_stdout(io.StringIO()) as page, suppress(SystemExit):
            args.execute(args)
        found[command[0]] = page.getvalue()
    return found


@pytest.mark.skipif(not BROWSER, reason="no Chromium is on PATH; .ci/run installs one where it can")
def test_no_word_breaks_and_no_page_scrolls_sideways(pages, tmp_path):
    views = list(product(pages, WIDTHS, PAPERS))
    frames = "".join(
        f'<iframe width="{width}" height="800" style="color-scheme: {scheme}" srcdoc="{escape(pages[name])}"></iframe>'
        for name, width, scheme in views
    )
    (tmp_path / "frames.html").write_text(f'<meta charset="utf-8"><script>{INSPECT}</script><body>{frames}')
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --dump-dom""".split()
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    found = json.loads(unescape(re.search(r"<body>(.*)</body>", shown.stdout, re.DOTALL)[1]))
    fine = {"broken": [], "sideways": False, "name_moved": False, "images_shown": True}
    assert dict(zip(views, found, strict=True)) == {view: fine | {"paper": PAPERS[view[2]]} for view in views}


def test_explain_marks_the_change(pages):
    assert "&lt;b&gt;It is 10:<mark>02</mark>." in pages["explain"]
    assert "of them: A clock, id or counter changed (volatile_value). Fix:" in pages["explain"]


def test_check_and_plan_lead_with_their_answers(pages):
    assert re.search(r'class="headline">[^<]*No case', pages["check"])
    assert re.search(r'class="headline">[^<]*\d agents? of weightless on vllm', pages["plan"])
    assert "vllm serve" in pages["plan"]


def test_no_two_strategies_share_a_colour():
    assert len({look["color"] for look in looks_by_name(map(str, range(60))).values()}) == 60


def test_no_share_reads_100_beside_a_lost_token():
    parts = (
        "reusable_tokens resent_client_tokens resent_template_tokens rounding_tokens unexplained_tokens reply_tokens"
    )
    sums = dict.fromkeys(parts.split(), 0) | {"prompt_tokens": 100_010, "new_tokens": 10, "reuse_pct": 100.0}
    table = ledger_table(["a"], [sums | {"cached_tokens": 99_999, "lost_tokens": 1}])
    assert table.rows == [["a", "100,010", "99,999", "10", "1", "99.9"]]


def test_the_worst_misses_cover_every_cause():
    def finding(cause, tokens):
        place = {
            "arm": "a",
            "conversation": "c",
            "turn": 1,
            "where": f"message {tokens}",
            "before": None,
            "after": None,
        }
        return place | {"cause": cause, "tokens_lost": tokens, "seconds_lost": None, "requests": 1, "fix": ""}

    misses = worst_misses([*(finding("volatile_value", 900 - n) for n in range(20)), finding("evicted", 20)])
    assert len(misses) == MOST_MISSES
    assert misses[1].title.startswith("The cache was full (evicted)")


def test_a_miss_that_arms_share_is_shown_once(tmp_path):
    config = {"server": {"model": "weightless"}, "workload": {"conversations": 1, "turns": 3}}
    config |= {"strategies": ["dynamic_system"], "sweep": {"server.context": [4096, 8192]}}
    findings = run_report(simulate(tmp_path, config)).findings
    misses = worst_misses(findings)
    assert misses[0].place.endswith("It also happens in 1 other arm")
    assert left_out(findings, misses) == 0


def test_notes_that_differ_only_in_a_percentage_are_merged():
    notes = [("a", "It used 41% of it."), ("b", "It used 7% of it."), ("c", "It broke.")]
    assert _merged(notes) == {"It used 7% to 41% of it.": "a and b", "It broke.": "c"}
