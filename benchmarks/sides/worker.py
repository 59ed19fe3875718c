"""The main loop of a benchmark's worker process, which times steps on the parent's request."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def serve(step: Callable[[], Any], **facts: Any) -> None:
    """Answers each line of input with a step's mean time over that many seconds, by default 1.

    It warms up at the first request, so that several sides can load at once without computing.
    """
    print("@" + json.dumps(facts), flush=True)
    for turn, line in enumerate(sys.stdin):
        for _ in range(0 if turn else 2):
            step()
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < float(line.strip() or 1):
            step()
            count += 1
        seconds = (time.perf_counter() - start) / count
        print("@" + json.dumps({"seconds": seconds, "bytes": peak_bytes()}), flush=True)
