"""The manual's examples, the notebooks and the reference runs all work."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import prefixbench
from prefixbench.cli.arguments import parser
from prefixbench.runner.experiment import load_experiment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, cli, monkeypatch):
    (tmp_path / "results").symlink_to(ROOT / "results")
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        script = tmp_path / (named[1] if (named := re.match(r"# (\w+\.py)", code)) else "example.py")
        script.write_text(code)
        subprocess.run([sys.executable, script], check=True)
    for text in blocks(page, "yaml"):
        assert load_experiment(yaml.safe_load(text)).arms
    for line in re.findall(r"^prefixbench .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)[1:]
        is_quick = "weightless" in line or re.match(r"prefixbench (report|explain) results/[^>]*$", line)
        if is_quick and name != "serve":
            assert cli(name, *arguments).returncode == 0, line
        else:  # it needs the reader's own server or files
            parser().parse_args([name, *arguments])
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_notebooks_run_and_make_every_figure_of_the_docs(tmp_path):
    subprocess.run([sys.executable, ROOT / "notebooks" / "execute.py", tmp_path], check=True)
    assert {path.name for path in (ROOT / "docs" / "figures").iterdir()} == {path.name for path in tmp_path.iterdir()}
    assert all("image/png" in notebook.read_text() for notebook in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("folder", sorted((ROOT / "results").glob("*/run.json")), ids=lambda path: path.parent.name)
def test_a_reference_run_opens_whole(folder):
    run = prefixbench.load(folder.parent)
    assert set(run.summary().status) <= {"ok", "skipped"}
    assert len(run.requests) == len((folder.parent / "requests.jsonl").read_text().splitlines())
    assert not re.search(r"/(root|home|tmp|Users)/", folder.read_text())
