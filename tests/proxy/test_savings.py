from helpers import system
from prefixbench import Request
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import function_tool, user
from prefixbench.core.writer import Writer
from prefixbench.proxy.savings import reusable_tokens


def test_the_tools_in_front_of_a_changed_one_count_as_reused():
    tools = [function_tool(f"tool{number}", Writer(number).prose(200), {}, []) for number in range(10)]
    changed = [*tools[:8], function_tool("tool8", "Another description.", {}, []), tools[9]]
    messages = [system("You help."), user("Go on.")]
    reused_tokens = reusable_tokens(Request(messages, tools), Request(messages, changed))
    assert abs(reused_tokens / request_tokens(Request(messages[:1], tools[:8])) - 1) < 0.05
