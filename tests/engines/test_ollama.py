"""Runs against a real Ollama, which drops old messages from a long prompt and answers all the same."""

import pytest

import prefixbench
from helpers import by_arm, launched, run
from prefixbench import UserError
from prefixbench.core.messages import assistant, user
from prefixbench.core.requests import Request
from prefixbench.core.truncation import too_short
from prefixbench.core.writer import Writer
from prefixbench.models.shape import Kind
from prefixbench.report.content import run_report
from prefixbench.servers.checks import Checks
from real_ollama import CONTEXT, ollama

pytestmark = pytest.mark.engines
CONFIG = {"workload": {"conversations": 2, "turns": 3}, "strategies": ["correct", "dynamic_system"]}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as url:
        yield url


def test_it_is_recognised_and_given_its_own_advice(url, tmp_path):
    result = run(tmp_path, CONFIG, server__url=url, server__model="with-tools")
    assert set(by_arm(result).status) == {"ok"}
    notes = " ".join(run_report(result).notes)
    assert "--enable-prompt-tokens-details" not in notes
    assert "Ollama" in notes or result.requests.cached_tokens.notna().all()


def test_a_cut_is_caught_though_the_count_looks_sound(url, tmp_path):
    def history(turns):
        pairs = [(user(Writer(turn).prose(400)), assistant("Noted.")) for turn in range(turns)]
        return Request([*(message for pair in pairs for message in pair), user("Go on.")])

    with launched(tmp_path / "log", url=url, model="with-tools") as (server, wait):
        assert (server.facts.name, server.resolved.context, server.resolved.kind) == ("ollama", CONTEXT, Kind.PLAIN)
        wait(Checks(server).require_fit("arm", history(7)))
        reply = wait(server.send(history(12)))
        assert (reply.error, too_short(history(12), reply), reply.prompt_tokens < CONTEXT) == (None, False, True)
        with pytest.raises(UserError, match="OLLAMA_CONTEXT_LENGTH"):
            wait(Checks(server).require_fit("arm", history(12)))


def test_a_model_without_a_tool_template_is_told_so(url, tmp_path):
    with pytest.raises(UserError, match=r"TEMPLATE renders \.Tools"):
        run(tmp_path, CONFIG, server__url=url, server__model="no-tools")


def test_check_finds_the_cut(url):
    result = prefixbench.check(url, "with-tools", seconds=600)
    assert (result.engine, result.cuts_prompts, result.context_tokens) == ("ollama", True, CONTEXT)
    assert result.caching is not False  # it may be judged by time, which a busy machine can hide
    assert [case.outcome for case in result.cases if case.name == "long_prompt"] == ["lost"]
