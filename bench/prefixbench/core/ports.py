"""Ports on the loopback interface, the only one that prefixbench listens on."""

import socket

from prefixbench.core.errors import UserError

LOOPBACK = "127.0.0.1"


def free_port(wanted: int | None = None) -> int:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((LOOPBACK, wanted or 0))
        except OSError as error:
            raise UserError(f"Port {wanted} is busy ({error.strerror}): choose another, or give none.") from None
        return int(listener.getsockname()[1])
