"""A server's crash is shown with the line that holds its cause."""

import pytest

from helpers import launched
from made_up_hardware import write_program
from prefixbench import RunError
from prefixbench.servers.crash import cause_lines

BACKTRACE = [f"#{frame}  0x00007f in ggml_abort () at ggml.c:{frame}" for frame in range(30)]


@pytest.mark.parametrize(
    "cause",
    [
        "/src/tools/server/server-context.cpp:2511: pos_min == -1, but n_past > 0 - should not happen",
        "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 4608.00 MiB: cudaMalloc failed: out of memory",
        "(EngineCore pid=7) ERROR 01-04 [core.py:9] ValueError: No available memory for the cache blocks.",
        "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'",
        "launch_server.py: error: unrecognized arguments: --nope",
    ],
)
def test_the_cause_is_found_among_warnings_and_backtraces(cause):
    before = ["WARNING Failed to import _C: ImportError: no libcuda", "    raise ValueError(message)"]
    after = ["30\t../sysdeps/unix/sysv/linux/wait4.c: No such file or directory.", *BACKTRACE]
    assert cause_lines([*before, cause, *after, "RuntimeError: It failed. See root cause above."]) == [cause]


def test_a_launch_that_fails_shows_the_cause(tmp_path):
    lines = ["ggml.c:10: GGML_ASSERT(ok) failed", *BACKTRACE]
    program = write_program(tmp_path / "llama-server", "#!/bin/sh\n" + "".join(f"echo '{x}' >&2\n" for x in lines))
    (tmp_path / "log").write_text("error: of an earlier start\n")
    with pytest.raises(RunError, match=r"likely cause:\n    ggml\.c:10: GGML_ASSERT\(ok\) failed\nIts log ends"):
        launched(tmp_path / "log", model="weightless", package=str(program)).__enter__()
