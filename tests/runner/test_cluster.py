import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import prefixbench
from helpers import by_arm, run

ISOLATED = ["unshare", "--net", "--map-root-user"]


def test_a_sweep_on_ray_gives_the_same_counts_though_a_node_is_killed(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("the cluster needs a network namespace of its own")
    config = {
        "server": {"model": "weightless", "args": ["--threads", "1"]},
        "strategies": ["correct", "dynamic_system"],
    }
    config |= {"workload": {"conversations": 2, "turns": 5}, "sweep": {"server.context": [4096, 8192]}}
    # Real pauses keep both nodes busy until the kill. They change no count.
    config["load"] = {"pause_s": 1, "concurrency": 2, "one_at_a_time": True, "pin_slots": True}
    local = run(tmp_path / "plain", config, load__pause_s=0)
    command = [
        *ISOLATED,
        sys.executable,
        Path(__file__).parents[1] / "support" / "ray_cluster.py",
        json.dumps(config),
        tmp_path / "ray",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "start again, cold" in result.stderr
    columns = ["status", "requests", "prompt_tokens", "cached_tokens", "new_tokens"]
    pd.testing.assert_frame_equal(by_arm(prefixbench.load(tmp_path / "ray"))[columns], by_arm(local)[columns])
