import json
import os
import re
import shutil
import subprocess
from html import escape, unescape
from xml.etree import ElementTree

import pytest

import prefixbench
from helpers import simulate
from prefixbench.core.messages import user
from prefixbench.report.content import run_report
from prefixbench.report.explanation import print_explanation
from prefixbench.report.html import write_report
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.style import looks_by_name
from prefixbench.report.words import _merged
from prefixbench.report.worst_misses import MOST_MISSES, worst_misses

WIDTHS = (390, 1280)
# A frame gives the page its width, as a headless window cannot be as narrow as a phone.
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
@pytest.mark.parametrize(
    ("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(23, 23, 28)")], ids=["light", "dark"]
)
def test_no_word_breaks_and_the_page_never_scrolls_sideways(folder, tmp_path, scheme, paper):
    page = escape((folder / "report.html").read_text())
    frames = "".join(f'<iframe width="{width}" height="800" srcdoc="{page}"></iframe>' for width in WIDTHS)
    (tmp_path / "frames.html").write_text(f'<meta charset="utf-8"><script>{INSPECT}</script><body>{frames}')
    command = """chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --dump-dom""".split()
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--blink-settings=preferredColorScheme={scheme}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    shown = subprocess.run([*command, (tmp_path / "frames.html").as_uri()], capture_output=True, text=True, timeout=120)
    found = json.loads(unescape(re.search(r"<body>(.*)</body>", shown.stdout, re.DOTALL)[1]))
    expected = {"broken": [], "sideways": False, "name_moved": False, "images_shown": True, "paper": paper}
    assert found == [expected] * len(WIDTHS)


def test_explain_writes_a_page_with_the_change_marked(tmp_path, capsys):
    def body(time, *more):
        return {"messages": [{"role": "system", "content": f"<b>It is {time}."}, user("Hello there. " * 40), *more]}

    lines = [body("10:01"), body("10:02", {"role": "assistant", "content": "Hello"}, user("More"))]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    print_explanation(prefixbench.explain(tmp_path / "log.jsonl"), "html", "log.jsonl")
    page = capsys.readouterr().out
    assert "&lt;b&gt;It is 10:<mark>02</mark>." in page
    assert "The largest cause is volatile_value" in page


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
        place = {"arm": "a", "conversation": "c", "turn": 1, "where": None, "before": None, "after": None}
        return place | {"cause": cause, "tokens_lost": tokens, "seconds_lost": None, "requests": 1, "fix": ""}

    misses = worst_misses([*(finding("volatile_value", 900 - n) for n in range(20)), finding("evicted", 20)])
    assert len(misses) == MOST_MISSES
    assert misses[1].title.startswith("evicted")


def test_notes_that_differ_only_in_a_percentage_are_merged():
    notes = [("a", "It used 41% of it."), ("b", "It used 7% of it."), ("c", "It broke.")]
    assert _merged(notes) == {"It used 7% to 41% of it.": "a and b", "It broke.": "c"}
