"""Chooses the number of threads for every command. MXNet's own default is half the logical CPUs."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from .._native import cores

#: How long libgomp's idle threads spin. With its default of 300,000, two processes that run MXNet's
#: or oneDNN's kernels on the same cores slow each other more than tenfold. The native core has the
#: same default for its own loops (core/parallel.cc).
_SPIN_COUNT = 10_000


def thread_count(count: int | None = None) -> int:
    """The threads for a command: `count`, or else OMP_NUM_THREADS, or else this process's cores."""
    return count or _users_count() or cores.share_of_cores()


def use_threads(count: int | None = None) -> None:
    """Makes MXNet run on a number of threads. Call it before any work or output.

    MXNet and OpenMP read OMP_NUM_THREADS as they load, and importing gluon_mp has loaded them. So
    if that variable has to change, the process starts again, with the same id, arguments and
    streams.

    Args:
        count: By default OMP_NUM_THREADS, or else `share_of_cores()`.

    Example:
        if __name__ == "__main__":
            use_threads()
    """
    if thread_count(count) != _users_count():
        become_python(sys.orig_argv[1:], count, {})


def become_python(words: Sequence[str], count: int | None, extra: Mapping[str, str]) -> NoReturn:
    """Replaces this process by `python WORDS`, with OpenMP's and `extra` variables set."""
    environment = {**os.environ, **extra}
    if (threads := thread_count(count)) != _users_count():
        environment["OMP_NUM_THREADS"] = str(threads)
    if "OMP_WAIT_POLICY" not in environment:
        environment.setdefault("GOMP_SPINCOUNT", str(_SPIN_COUNT))
    # OpenMP may have pinned this thread to one core, and the new program would inherit that.
    os.sched_setaffinity(0, cores.allowed_cpus())
    os.execve(sys.executable, [sys.executable, *words], environment)


def _users_count() -> int:
    """OMP_NUM_THREADS, or 0 if it is unset or not valid. In a list, the first number applies."""
    match = re.fullmatch(r"\s*(\d+)\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return int(match[1]) if match else 0
