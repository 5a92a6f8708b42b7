import json

import pytest

import prefixbench
from prefixbench.cli.arguments import parser
from prefixbench.models import OUR_TEMPLATE

# Keeps reasoning only since the last user message, unless its option says otherwise.
FORGETFUL = """
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}
{{- tools | tojson }}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and (loop.index0 > ns.last or KEEPS) %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PROMPT = "<|im_start|>assistant\n\n"


def checked(tmp_path, template, **options):
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8")
    return prefixbench.check(chat_template=tmp_path / "t.jinja", **options)


def by_name(result):
    return {case.name: case for case in result.cases}


def lost(result):
    return [case.name for case in result.cases if case.ok is False]


def command(*arguments):
    args = parser().parse_args(["check", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        args.execute(args)
    return ended.value.code


def test_a_template_that_only_appends_loses_nothing():
    result = prefixbench.check(chat_template=OUR_TEMPLATE)
    assert result.ok is True
    assert all(case.ok and case.got_tokens == case.expected_tokens > 0 for case in result.cases)


def test_an_option_is_advised_only_if_it_cures(tmp_path):
    curable = checked(tmp_path, FORGETFUL.replace("KEEPS", "preserve_thinking"))
    assert lost(curable) == ["turn_after_reasoning"]
    assert by_name(curable)["turn_after_reasoning"].option == {"preserve_thinking": True}
    assert "drops earlier reasoning" in by_name(curable)["turn_after_reasoning"].what
    named_only = checked(tmp_path, FORGETFUL.replace("KEEPS", "preserve_thinking and false"))
    assert lost(named_only) == ["turn_after_reasoning"]
    assert by_name(named_only)["turn_after_reasoning"].option is None


def test_a_rewritten_tail_costs_a_recurrent_model_more(tmp_path):
    template = TURNS + "<|im_start|>assistant\n<think>I will think about it with care.</think>"
    plain = by_name(checked(tmp_path, template, model="weightless"))["growing_conversation"]
    recurrent = by_name(checked(tmp_path, template, model="weightless-recurrent"))["growing_conversation"]
    assert plain.ok and plain.expected_tokens - plain.got_tokens == plain.rewritten_tokens < 20
    assert recurrent.ok is False and recurrent.expected_tokens - recurrent.got_tokens > 500


def test_a_date_is_noted_and_a_clock_fails(tmp_path):
    dated = checked(tmp_path, "{{ date_string or strftime_now('%d %b') }}" + TURNS + PROMPT)
    assert dated.ok and dated.writes_date and any("date_string" in note for note in dated.notes)
    clocked = checked(tmp_path, "{{ strftime_now('%H:%M') }}" + TURNS + PROMPT)
    assert "growing_conversation" in lost(clocked)


@pytest.mark.parametrize(
    ("top", "fate", "ok"),
    [
        ("{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}", "moved", False),
        ("{{ messages[0].content }}", "dropped", True),
        ("{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}", "refused", None),
    ],
)
def test_the_fate_of_a_late_system_message(tmp_path, top, fate, ok):
    result = checked(tmp_path, top + TURNS.replace("in messages", "in messages if m.role != 'system'") + PROMPT)
    assert (result.late_system, by_name(result)["late_system_message"].ok) == (fate, ok)


def test_text_that_is_no_chat_template_gets_no_all_clear(tmp_path):
    for text in ("Hello.", "", "{% if %}"):
        with pytest.raises(prefixbench.UserError):
            checked(tmp_path, text)


def test_a_folder_gives_one_row_for_each_file(tmp_path, capsys):
    (tmp_path / "good.jinja").write_bytes(b"\xef\xbb\xbf" + OUR_TEMPLATE.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "forgetful.JINJA").write_text(FORGETFUL)
    (tmp_path / "broken.jinja").write_bytes(b"\xff{% if")
    assert command("--chat-template", tmp_path, "--out", tmp_path / "check.json") == 1
    assert "1 lose much in some case, and 1 in none" in capsys.readouterr().out
    saved = json.loads((tmp_path / "check.json").read_text())
    assert [each["ok"] for each in saved["templates"]] == [None, False, True]


def test_a_chat_is_tried_without_tools_too(tmp_path):
    result = checked(tmp_path, "{{ '' if tools else messages | length }}" + TURNS + PROMPT)
    assert lost(result) == ["chat_without_tools"]


def test_the_page_has_the_verdict_and_quotes_a_template_as_text(tmp_path, capsys):
    (tmp_path / "t.jinja").write_text(FORGETFUL)
    assert command("--chat-template", tmp_path / "t.jinja", "--format", "html") == 1
    page = capsys.readouterr().out
    assert "This template breaks the cache." in page and "&lt;think&gt;" in page and "<think>" not in page


def test_out_overwrites_only_an_earlier_check(tmp_path):
    out = tmp_path / "out.json"
    assert command("--chat-template", OUR_TEMPLATE, "--out", out) == 0
    assert command("--chat-template", OUR_TEMPLATE, "--out", out) == 0
    out.write_text("my notes")
    with pytest.raises(prefixbench.UserError, match="not a check's result"):
        command("--chat-template", OUR_TEMPLATE, "--out", out)
    assert out.read_text() == "my notes"
