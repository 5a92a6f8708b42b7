"""Reads the flags that a user has given to a server."""

from collections.abc import Sequence

from prefixbench.core.errors import UserError


class UserFlags:
    """Each method takes all spellings of one flag. The last value counts, as it does for the servers."""

    def __init__(self, args: Sequence[str]) -> None:
        self._words = [word for arg in args for word in arg.split("=", 1)]

    def value(self, *names: str) -> str | None:
        """Gives the word after the flag, or None if the flag is not set."""
        found = None
        for word, following in zip(self._words, [*self._words[1:], ""], strict=False):
            if word in names:
                found = following
        return found

    def has(self, *names: str) -> bool:
        return self.value(*names) is not None

    def number(self, *names: str) -> float | None:
        value = self.value(*names)
        try:
            return None if value is None else float(value)
        except ValueError:
            raise UserError(f"In server.args, {names[0]} needs a number.") from None

    def whole(self, default: int, *names: str, least: int = 0) -> int:
        number = self.number(*names)
        if number is None:
            return default
        if not number.is_integer() or number < least:
            raise UserError(f"In server.args, {names[0]} needs a whole number of at least {least}.")
        return int(number)
