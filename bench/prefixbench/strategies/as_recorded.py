"""The strategy that changes nothing."""

from prefixbench.strategies.base import Strategy


class AsRecorded(Strategy):
    """Sends a log's own requests. On a generated workload, it is `correct`."""

    is_control = True
