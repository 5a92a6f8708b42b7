"""What the notebooks share."""

import os
from io import BytesIO
from pathlib import Path

import matplotlib
from IPython.display import Image

import prefixbench

RESULTS = Path(__file__).parents[1] / "results"
HEADLINE = ["uncached_per_conversation", "wait_s", "facts_in_prompt_pct", "verdict"]


def load(name):
    return prefixbench.load(RESULTS / name)


def table(run, columns=HEADLINE):
    return run.summary().set_index("arm")[columns].round(2)


def show(figure, name):
    """Shows a figure. Under `make figures`, it is also saved for the docs."""
    figure.savefig(image := BytesIO(), format="png", dpi=110, metadata={"Software": None})
    if folder := os.environ.get("PREFIXBENCH_FIGURES"):
        Path(folder).mkdir(exist_ok=True)
        (Path(folder) / f"{name}.png").write_bytes(image.getvalue())
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            figure.savefig(Path(folder) / f"{name}.svg", metadata={"Date": None, "Creator": None})
    return Image(image.getvalue())
