"""Finds the tokens with which a chat template starts a user's message."""

from prefixbench.core.messages import Message, assistant, user
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Request
from prefixbench.models.prompter import Prompter


def user_mark(prompter: Prompter) -> Tokens:
    """Gives what lies between a reply's closing tokens and the text of the next question."""

    def tokens(*messages: Message) -> Tokens:
        return prompter.tokens([Request([user("x"), *messages], options={"add_generation_prompt": False})])[0]

    closing_tokens = _common_ending(tokens(assistant("x")), tokens(assistant("y")))
    asked = tokens(assistant("x"), user("x"))
    reply_end = len(asked) - _common_ending(asked, tokens(assistant("y"), user("x")))
    question_start = common_prefix(asked, tokens(assistant("x"), user("y")))
    return asked[reply_end + closing_tokens : question_start]


def _common_ending(one: Tokens, other: Tokens) -> int:
    return common_prefix(one[::-1], other[::-1])
