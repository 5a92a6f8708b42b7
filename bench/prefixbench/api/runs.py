"""`prefixbench.run` and `prefixbench.simulate`: an experiment and its report, from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefixbench.core.messages import Json
from prefixbench.runner.experiment import Experiment, load_experiment
from prefixbench.runner.measure import Mode, measure, new_folder
from prefixbench.runner.prediction import load_prediction

Source = str | Path | Json


def run(
    config: Source, out: str | Path | None = None, overrides: Mapping[str, Any] | None = None, ray: str | None = None
) -> Path:
    """Runs a config file, a shipped config's name or a dict, and gives the run folder, with its report."""
    return _with_report(load_experiment(config, overrides), out, Mode(ray=ray))


def simulate(
    config: Source,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    fit: str | Path | None = None,
) -> Path:
    """Like `run`, with a cache model in place of the server. `fit` is a measured run to take times from."""
    experiment = load_prediction(lambda keys: load_experiment(config, {**keys, **(overrides or {})}))
    return _with_report(experiment, out, Mode(simulated=True, fit=Path(fit) if fit else None))


def _with_report(experiment: Experiment, out: str | Path | None, mode: Mode) -> Path:
    from prefixbench.report.html import write_report

    folder = Path(out) if out else new_folder(experiment.name)
    measure(experiment, folder, mode)
    write_report(folder)
    return folder
