"""Executes the notebooks. With a folder, their figures go there and the notebooks stay as they are."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

HERE = Path(__file__).parent

if __name__ == "__main__":
    os.environ["PREFIXBENCH_FIGURES"] = str(
        Path(sys.argv[1] if sys.argv[1:] else HERE.parent / "docs/figures").resolve()
    )
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for the kernel
    for path in sorted(HERE.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as sockets:  # no port is opened
            config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
            NotebookClient(
                notebook, config=config, record_timing=False, resources={"metadata": {"path": HERE}}
            ).execute()
        if not sys.argv[1:]:
            nbformat.write(notebook, path)
