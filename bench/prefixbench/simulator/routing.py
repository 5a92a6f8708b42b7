"""Chooses the replica of a simulated request."""

from collections.abc import Sequence

from prefixbench.core.dispatch import Dispatcher
from prefixbench.core.prefix import PrefixTree, Tokens
from prefixbench.simulator.replica import Replica

# The defaults of vllm-router and sglang-router.
BALANCE_GAP_REQUESTS = 64
BALANCE_RATIO = 1.5
LEAST_MATCHED_SHARE = 0.3


class Router:
    """`cache_aware` remembers where past prompts went, and never looks at the caches. It matches tokens, not text."""

    def __init__(self, replicas: Sequence[Replica], routing: str) -> None:
        self._replicas, self._is_cache_aware = replicas, routing == "cache_aware" and len(replicas) > 1
        self._dispatcher = Dispatcher(len(replicas), routing == "sticky")
        self._past = PrefixTree()
        self._went_to: list[int] = []  # for each past request

    def loads(self) -> list[int]:
        return [replica.in_flight for replica in self._replicas]

    def end(self, conversation: str) -> None:
        """Is told that a conversation has ended, which a real router is not."""

    def choose(self, conversation: str, prompt: Tokens) -> int:
        if not self._is_cache_aware:
            return self._dispatcher.choose(conversation)
        matched_tokens, earlier_request = self._past.add(prompt, len(self._went_to))
        loads = self.loads()
        most, least = max(loads), min(loads)
        is_unbalanced = most - least > BALANCE_GAP_REQUESTS and most > BALANCE_RATIO * least
        if is_unbalanced or matched_tokens <= LEAST_MATCHED_SHARE * len(prompt):
            chosen = loads.index(least)
        else:
            chosen = self._went_to[earlier_request]
        self._went_to.append(chosen)
        return chosen
