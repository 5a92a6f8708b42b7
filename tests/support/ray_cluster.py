"""Runs a config on a two-node cluster and kills a busy node. It must be alone in a network namespace."""

import fcntl
import json
import os
import socket
import struct
import sys
import threading
from pathlib import Path

from prefixbench.results.lines import Record
from prefixbench.runner.experiment import load_experiment
from prefixbench.runner.measure import Mode, measure

SET_FLAGS, UP = 0x8914, 0x41


def main(config, out):
    assert [
        name for _, name in socket.if_nameindex() if not name.startswith(("tun", "sit", "gre", "ip", "erspan"))
    ] == ["lo"]
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    started, killed = set(), threading.Event()

    def watch(line):
        if isinstance(line, Record):
            started.add(line.arm.split()[-1])
        if len(started) == 2 and not killed.is_set():  # both nodes are at work
            killed.set()
            nodes[0].kill_raylet()

    try:
        measure(load_experiment(json.loads(config)), Path(out), Mode(ray=cluster.address, watch=watch))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
