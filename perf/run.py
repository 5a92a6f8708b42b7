"""`make perf [ONLY=name]`: every speed target, in one run. Nothing else should use the machine."""

import sys
import tempfile
from pathlib import Path

import harness
import peers
import planning
import proxy
import scale
import server_verdicts
import templates
import timing_verdicts
from prefixbench.core import hardware

PARTS = [peers.client, peers.explain, peers.curve]
PARTS += [scale.start, scale.record, scale.strategies, scale.logs, scale.repeated_messages]
PARTS += [planning.simulate, planning.plan, planning.fit]
PARTS += [scale.load, scale.report, proxy.proxy_delay, proxy.proxy_load]
PARTS += [templates.templates, templates.template_verdicts, timing_verdicts.timing_verdicts]
PARTS += [server_verdicts.server_verdicts]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {part.__name__ for part in PARTS}:
        sys.exit(f"Unknown part {unknown.pop()}: use {', '.join(part.__name__ for part in PARTS)}.")
    print(hardware.summary())
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory(prefix="prefixbench-") as work:
                part(Path(work))
    sys.exit(bool(harness.missed))
