"""A replay leaves the cache as a live conversation does, so both prefill the same tokens."""

import asyncio
import json
import os

import openai
import pytest

from helpers import (
    ENGINES,
    assistant,
    by_arm,
    command_with_url,
    eventually,
    launched,
    run,
    server_settings,
    simulate,
    system,
    write_log,
)
from prefixbench import Request
from prefixbench.core.messages import tool_call, user
from prefixbench.core.requests import ScriptedReply
from prefixbench.core.writer import Writer
from prefixbench.models import OUR_TEMPLATE, find_model
from prefixbench.models.prompter import Dialect, Prompter
from prefixbench.models.reply_tokens import ReplyTokeniser
from prefixbench.models.tokenizer import load_tokenizer
from prefixbench.report.content import run_report

# PREFIXBENCH_LIVE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct tries a real model.
MODEL = os.environ.get("PREFIXBENCH_LIVE_MODEL", "weightless")
TURNS = 4
THOUGHT = "The user wants a summary, so I read the notes and pick out what matters most."
DROPS_REASONING = """{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\\n' + m.content.split('</think>')[-1].lstrip() + '<|im_end|>\\n' }}
{%- endfor %}{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""


def thinking_first(engine):
    """No small model reasons by itself, so the server is told how each reply begins."""
    opening = f"<think>\n{THOUGHT}\n</think>\n\n"
    pattern = opening.replace("\n", r"\n").replace(".", r"\.") + "[A-Za-z][a-z ]{200,400}"
    return {
        "llamacpp": {"grammar": f"root ::= {json.dumps(opening)} [A-Za-z] [a-z ,.]*"},
        "vllm": {"structured_outputs": {"regex": pattern}},
        "sglang": {"regex": pattern},
    }[engine]


def converse(url, name, extra_body):
    client = openai.OpenAI(base_url=url, api_key="none", default_headers={"x-session-id": name})
    writer = Writer(name)
    messages = [system(f"{name} {writer.prose(150)}")]
    for _ in range(TURNS):
        messages.append(user(f"{writer.prose(60)} Summarise that."))
        answer = client.chat.completions.create(
            model="prefixbench", messages=messages, max_tokens=70, temperature=0, extra_body=extra_body
        )
        messages.append(answer.choices[0].message.model_dump(exclude_none=True))


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_a_recorded_conversation_replays_with_the_same_uncached_tokens(engine, tmp_path):
    settings, log = server_settings(engine, model=MODEL, context=2048, cache_tokens=4096), tmp_path / "log.jsonl"
    (tmp_path / "drops.jinja").write_text(DROPS_REASONING)
    settings["chat_template"] = str(tmp_path / "drops.jinja")
    with (
        launched(tmp_path / "server.log", **settings) as (server, _),
        command_with_url("record", "--url", server.url, "--out", log) as url,
    ):
        converse(url, "plain", {})
        converse(url, "thinking", {} if MODEL == "weightless" else thinking_first(engine))
        eventually(lambda: log.read_text().count("\n") == 2 * TURNS)
    usages = [json.loads(line)["response"]["usage"] for line in log.read_text().splitlines()]
    uncached = [usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    live = [sum(uncached[:TURNS]), sum(uncached[TURNS:])]
    config = {"server": settings, "workload": {"path": str(log)}, "strategies": ["as_recorded"]}
    config |= {"sweep": {"load.concurrency": [1, 2]}, "load": {"pin_slots": engine == "llamacpp"}}
    replayed = run(tmp_path / "run", config)
    for result in (replayed, simulate(tmp_path / "simulated", config)):
        sums = result.requests.groupby(["arm", "conversation"]).uncached_tokens.sum()
        print(engine, result.meta["source"], live, sums.tolist())
        assert sums.tolist() == pytest.approx(live * 2, rel=0.02)
    assert list(by_arm(replayed).credit_tokens) == [0, 0]
    assert by_arm(replayed).counters_agree.all()


def as_written(reply, template, finish_reason="stop"):
    prompter = Prompter.of_model(find_model("weightless"), template, Dialect())

    async def tokenise(request):
        return prompter.tokens([request])[0]

    tokens = asyncio.run(ReplyTokeniser(tokenise).tokens(ScriptedReply(reply, finish_reason == "length"), {}))
    return load_tokenizer(find_model("weightless"), False).decode(list(map(ord, tokens)), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (assistant("All is well."), "All is well."),
        (assistant("Yes.", reasoning_content="Hm."), "<think>\nHm.\n</think>\nYes."),
        (tool_call("a", "f", {"x": 1}, "So."), 'So.\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'),
    ],
)
def test_a_reply_is_cut_out_without_its_frame(reply, text):
    assert as_written(reply, OUR_TEMPLATE.read_text()) == text


def test_a_cut_off_reply_lacks_its_last_token():
    assert as_written(assistant("One two three"), OUR_TEMPLATE.read_text(), "length") == "One two"


@pytest.mark.parametrize("reply", [assistant("Yes.", reasoning_content="Hm."), assistant("<think>Hm.</think>Yes.")])
def test_reasoning_that_the_template_drops_is_still_written(reply):
    assert as_written(reply, DROPS_REASONING).startswith("<think>\nHm.")


def test_a_template_that_drops_reasoning_costs_the_answer_behind_it(tmp_path):
    answer = Writer(1).prose(300)
    messages = [user("Why?"), assistant(answer, reasoning_content=THOUGHT), user("And?"), assistant("So.")]
    (tmp_path / "drops.jinja").write_text(DROPS_REASONING)
    config = {
        "server": {"model": "weightless"},
        "workload": {"path": str(write_log(tmp_path / "log", [{"traj": messages}]))},
    }
    config["sweep"] = {"server.chat_template": ["chatml-tools", str(tmp_path / "drops.jinja")]}
    kept, dropped = run(tmp_path / "run", config).requests.query("turn == 1").uncached_tokens
    assert kept < 20 < 280 < dropped


def test_where_a_reply_cannot_be_cached_the_figures_are_corrected(tmp_path, fake):
    turns = [message for n in range(4) for message in (user(Writer(n).prose(100)), assistant(Writer(-n).prose(300)))]
    config = {"server": {"url": fake().url}, "workload": {"path": str(write_log(tmp_path / "log", [{"traj": turns}]))}}
    result = run(tmp_path / "run", config)
    later = result.requests[result.requests.turn > 0]
    share = later.credit_tokens.sum() / (later.prompt_tokens - later.cached_tokens).sum()
    assert share == pytest.approx(0.72, abs=0.05)
    row = by_arm(result).iloc[0]
    assert row.uncached_tokens == row.prompt_tokens - result.requests.cached_tokens.sum() - row.credit_tokens
    assert any("are corrected" in note for note in run_report(result).notes)


def test_no_request_of_ours_aborts_a_server_with_a_recurrent_model(tmp_path):
    retried = {"messages": [user("Hello")], "session_id": "a", "max_tokens": 9}
    config = {"workload": {"path": str(write_log(tmp_path / "log", [retried | {"time": n} for n in range(3)]))}}
    with launched(tmp_path / "server.log", model="weightless-recurrent") as (server, wait):
        rows = by_arm(run(tmp_path / "run", config | {"server": {"url": server.url}, "strategies": ["as_recorded"]}))
        assert (rows.status.iloc[0], rows.requests.iloc[0]) == ("ok", 3)
        # The model writes this very reply, so the slot already holds the tokens that are then sent.
        request = Request([user("Hi")], max_tokens=5)
        served = wait(server.send(request))
        server.caches_scripts = True
        tokens = wait(server.script_tokens(request, ScriptedReply(served.message, was_cut_off=True)))
        wait(server.cache_script(tokens, request, served))
        assert served.script_cached
        # A reply of four tokens would leave a checkpoint at the very end of its prompt, which a retry then meets.
        four = wait(server.script_tokens(request, ScriptedReply(assistant("one two three four"))))
        wait(server.cache_script(four, request, wait(server.send(request.generating(1)))))
        assert (len(four.reply), wait(server.send(request)).error) == (4, None)
