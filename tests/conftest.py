import os
import subprocess
import sys
from pathlib import Path

import pytest

from fake_server import FakeServer

PREFIXBENCH = [sys.executable, "-m", "prefixbench"]


@pytest.fixture
def fake():
    """Makes fake servers, for faults and timing that a real one cannot produce on demand."""
    started = []

    def start(**behaviour):
        started.append(FakeServer(**behaviour))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def cli(tmp_path):
    def call(*arguments, **options):
        command = [*PREFIXBENCH, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return call


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("PREFIXBENCH_SAMPLES"):
        pytest.skip("PREFIXBENCH_SAMPLES is not set")
    return Path(os.environ["PREFIXBENCH_SAMPLES"])
