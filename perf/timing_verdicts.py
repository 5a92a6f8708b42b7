"""How often `check` is right about caching by time alone. `python perf/timing_verdicts.py TRIES` runs it by itself."""

import sys
import time
from pathlib import Path

from harness import check, missed, printing_url
from prefixbench.checker.result import Evidence
from prefixbench.checker.server import check_server
from prefixbench.config.server import ServerConfig
from prefixbench.core.event_loop import run_loop
from prefixbench.models import CPU_MODEL

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from count_hider import counts_hidden

SERVE = (sys.executable, "-m", "prefixbench", "serve", "llamacpp")
LIMIT_S = 30


def timing_verdicts(work: Path | None = None, tries: int = 20, *settings: str) -> None:
    """Real llama.cpp with SmolLM2-135M and its counts hidden, with caching on and off. "Cannot tell" is not right."""
    for caching in (True, False):
        options = [word for setting in (f"server.caching={caching}", *settings) for word in ("--set", setting)]
        with (
            printing_url(*SERVE, "--model", CPU_MODEL, *options) as url,
            counts_hidden(url) as hidden,
        ):
            began = time.perf_counter()
            results = [run_loop(check_server(ServerConfig(url=hidden), LIMIT_S, True)) for _ in range(tries)]
            each_s = (time.perf_counter() - began) / tries
        not_right = [each for each in results if each.caching is not caching or each.evidence is not Evidence.TIMING]
        wrong = sum(each.caching is (not caching) for each in results)
        detail = f"{len(not_right)} of {tries}, of which {wrong} wrong; {each_s:.1f} s a try"
        check(
            f"check by time, caching {'on' if caching else 'off'}: share not right",
            len(not_right) / tries,
            0.05,
            detail,
        )
        for each in not_right:
            print(f"  {each.reason}")


if __name__ == "__main__":
    timing_verdicts(None, int(sys.argv[1]), *sys.argv[2:])
    sys.exit(bool(missed))
