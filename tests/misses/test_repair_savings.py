"""What `explain` says of `repair`, and what it refuses to say without evidence."""

from helpers import assistant, system, write_log
from prefixbench import explain
from prefixbench.core.messages import user
from prefixbench.core.writer import Writer

TALK = [(assistant if number % 2 else user)(Writer(number).prose(200)) for number in range(9)]
LISTING = "\n".join(f"src/{Writer(number).noun()}_{number}.py" for number in range(150))


def explained(tmp_path, requests, counts=()):
    lines = [{"request": {"messages": messages}, "session_id": "one"} for messages in requests]
    for line, count in zip(lines, counts, strict=False):
        line["response"] = {"usage": {"prompt_tokens": count}}
    return explain(write_log(tmp_path / "log.jsonl", lines))


def test_a_clock_is_mostly_saved_and_the_command_is_given(tmp_path):
    (finding,) = explained(tmp_path, [[system(f"Time: 10:0{n}"), *TALK[:n]] for n in (1, 3, 5, 7)]).findings
    assert 0.9 * finding["tokens_lost"] < finding["repair_saves_tokens"] < finding["tokens_lost"]
    assert f"{finding['repair_saves_tokens']:,} of these" in finding["fix"]
    assert finding["fix"].endswith("prefixbench proxy --url URL --strategy repair")


def test_dropped_history_is_not_saved(tmp_path):
    (finding,) = explained(tmp_path, [[system("Hello."), *TALK[n : n + 5]] for n in (0, 2, 4)]).findings
    assert (finding["repair_saves_tokens"], "proxy" in finding["fix"]) == (0, False)


def test_a_miss_that_is_only_put_off_is_not_counted_as_saved(tmp_path):
    first, second = ([system(f"Time: 10:0{n}"), *TALK[:n]] for n in (3, 5))
    third = [*second[:4], assistant("[removed]"), *TALK[4:7]]
    findings = {finding["cause"]: finding for finding in explained(tmp_path, [first, second, third]).findings}
    assert findings["volatile_value"]["repair_saves_tokens"] == 0


def test_a_new_day_in_a_rebuilt_first_message_is_a_volatile_value(tmp_path):
    monday, tuesday = user(f"Today is Monday.\n{LISTING}\nnew.py"), user(f"Today is Tuesday.\n{LISTING}")
    (finding,) = explained(tmp_path, [[monday, *TALK[1:3]], [tuesday, *TALK[1:5]]]).findings
    assert finding["cause"] == "volatile_value"


def test_the_gate_needs_something_that_was_sent_twice(tmp_path):
    unrelated = [{"messages": [system(Writer(n).prose(50)), TALK[2 * n]]} for n in range(3)]
    assert "no reuse to judge" in explain(write_log(tmp_path / "a.jsonl", unrelated)).failures(0)[0]
    assert explained(tmp_path, [TALK[:1], TALK[:3]]).failures(99) == []


def test_usage_that_no_context_could_give_is_not_called_a_cut(tmp_path):
    explanation = explained(tmp_path, [TALK[:5], TALK[:7]], counts=(100, 120))
    assert not explanation.findings
    assert explanation.gaps == ["In 2 requests, the logged usage does not fit the text, and is set aside."]
