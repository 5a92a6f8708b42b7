"""Run folders with chosen numbers, written without a server."""

import prefixbench
from prefixbench.results.lines import PassResult, Record
from prefixbench.results.store import Store
from prefixbench.runner.description import run_meta
from prefixbench.runner.experiment import load_experiment
from prefixbench.runner.preparation import server_groups

SERVER = {"engine": "llamacpp", "model": "m", "device": None, "rankable": False, "notes": [], "details": {}}
SERVER |= dict.fromkeys(
    "template precision version url command context block_tokens cache_tokens slots caching".split()
)
SERVER |= {"replicas": 1, "needs_checkpoints": False, "has_windows": False}


def written(folder, waits, scale=1, hardware="a", rounds=3, failure=None, **changes):
    """A run with one arm for each key of `waits`, and a two-turn conversation for each wait."""
    experiment = load_experiment({"strategies": [{"correct": {"label": label}} for label in waits]})
    meta = run_meta(experiment, server_groups(experiment, {}), {experiment.config.workload: "script"}, False)
    with Store(folder, 0, meta | {"notes": []}) as store:
        store.describe_server("server-1", SERVER)
        for arm, conversations in waits.items():
            for number, wait_s in enumerate(conversations):
                for turn in (0, 1):
                    fields = {"kind": "turn", "status": "ok", "ttft_s": wait_s / 2, "total_s": wait_s}
                    fields |= {"prompt_tokens": 100 * scale, "cached_tokens": 80 * turn * scale}
                    fields |= changes if number == 0 else {}
                    fields |= {"number": 2 * number + turn, "round": number}
                    store.add(Record(arm=arm, strategy="correct", conversation=f"c{number}", turn=turn, **fields))
            status = "failed" if failure else "ok"
            store.add(
                PassResult(arm=arm, status=status, error=failure, hardware=hardware, sitting=str(folder), rounds=rounds)
            )
    return prefixbench.load(folder)
