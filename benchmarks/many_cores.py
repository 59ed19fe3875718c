"""Projects a step's time on many cores from a machine with few: `many_cores.py WORKLOAD...`.

The core cuts its loops as it would for P threads, but runs them on one, and times each task. This
script replays the core's work stealing on those times, and adds 1 + P/4 microseconds for each loop
that forks. Everything else that the process does (Python, MXNet, oneDNN) counts as serial.

The figures are projections. They leave out the limit of memory bandwidth, data that moves between
cores or sockets, and lower clock rates on a busy CPU. On a CPU with native bfloat16, set
GLUON_MP_ENGINE=paired, since oneDNN's loops cannot be timed this way.
"""

import gluon_mp  # isort: skip  (before MXNet, which needs its shim on Python 3.12)

import argparse
import ctypes
import heapq
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from mxnet import nd

from gluon_mp._native import loader
from profile_step import make_step
from sides.workloads import parse

DEFAULT_WORKLOADS = ("ResNet-50", "MobileNetV2", "ResNet-50 inference, 1", "LSTM", "Transformer")
OUTSIDE = "outside the layers"


@dataclass
class Segment:
    """Serial work, followed by a parallel loop if there are tasks. Times are in seconds."""

    serial: float
    tasks: list[float] = field(default_factory=list)
    site: str = OUTSIDE

    def fork(self, threads: int) -> float:
        return (1 + threads / 4) * 1e-6 if threads > 1 and len(self.tasks) > 1 else 0

    def projected(self, threads: int) -> float:
        return self.serial + self.fork(threads) + longest_path(self.tasks, threads)


def longest_path(tasks: Sequence[float], threads: int) -> float:
    """When the last thread finishes, if they take tasks as `Tasks` in core/parallel.cc does."""
    if len(tasks) <= threads:
        return max(tasks, default=0)
    starts = [-(-len(tasks) * thread // threads) for thread in range(threads)]
    ends = [*starts[1:], len(tasks)]
    clocks = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = clocks[0]
        owner = thread
        while starts[owner] == ends[owner]:
            owner = (owner + 1) % threads
        heapq.heapreplace(clocks, (now + tasks[starts[owner]], thread))
        starts[owner] += 1
    return max(clocks)[0]


def rehearse(step: Callable[[], None], threads: int) -> list[Segment]:
    """Runs one step as for `threads` threads. core/trace.h describes the events."""
    core = loader.loaded()
    core.gmp_stop_rehearsal.restype = ctypes.c_char_p
    nd.waitall()
    start = time.process_time()
    core.gmp_start_rehearsal(threads)
    step()
    nd.waitall()
    total = time.process_time() - start
    events = [line.split("\t") for line in core.gmp_stop_rehearsal().decode().splitlines()[1:]]
    overhead = median(int(head[1:]) for head, *_ in events if head[0] == "N") * 1e-9
    segments: list[Segment] = []
    layer_start = None
    for head, *layer in events:
        kind, seconds = head[0], max(int(head[1:]) * 1e-9 - overhead, 0)
        if kind == "B":
            layer_start = len(segments)
        elif kind == "L":
            segments.append(Segment(0 if layer_start is None else seconds))
        elif kind == "T":
            segments[-1].tasks.append(seconds)
        elif kind == "E":
            segments.append(Segment(seconds))
            for segment in segments[layer_start:]:
                segment.site = " ".join(filter(None, layer[:3]))
            layer_start = None
    known = sum(segment.serial + sum(segment.tasks) for segment in segments)
    return [*segments, Segment(total - known - overhead * len(events))]


def typical(rehearsals: Sequence[list[Segment]]) -> list[Segment]:
    """Gives each piece of work its median time, so that an interrupt does not lengthen a loop."""
    counts = [tuple(len(segment.tasks) for segment in run) for run in rehearsals]
    usual = Counter(counts).most_common(1)[0][0]
    alike = [run for run, count in zip(rehearsals, counts, strict=True) if count == usual]
    return [
        Segment(
            median(segment.serial for segment in repeats),
            [median(times) for times in zip(*(s.tasks for s in repeats), strict=True)],
            repeats[0].site,
        )
        for repeats in zip(*alike, strict=True)
    ]


def print_sites(segments: list[Segment], alone: list[Segment], threads: int, count: int) -> None:
    """Prints the sites that are furthest from their one-thread time divided by `threads`."""

    def times(site: str) -> tuple[float, ...]:
        own = [segment for segment in segments if segment.site == site]
        return (
            sum(segment.projected(threads) for segment in own),
            sum(segment.projected(1) for segment in alone if segment.site == site) / threads,
            sum(sum(segment.tasks) for segment in own) / threads,
            sum(segment.serial for segment in own),
            sum(segment.fork(threads) for segment in own),
        )

    sites = {site: times(site) for site in {segment.site for segment in segments}}
    print("    projected    ideal     work   serial    forks (ms)")
    for site in sorted(sites, key=lambda site: sites[site][1] - sites[site][0])[:count]:
        print("    " + "".join(f"{seconds * 1e3:9.2f}" for seconds in sites[site]), site)


def real_seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    time.sleep(0.03)  # OpenMP's workers spin for a while, and a rehearsal would count that CPU time
    return seconds


def project(name: str, options: argparse.Namespace) -> None:
    work = parse(name)
    step, counts = make_step(work), [1, *options.threads]
    for _ in range(2 if work.train else 35):  # in inference, the guard checks the first 32 inputs
        step()
    runs: dict[int, list[list[Segment]]] = {threads: [] for threads in counts}
    real = []
    for _ in range(options.rounds):
        for threads in counts:
            if not work.train:
                rehearse(step, threads)  # a kernel for this thread count may pack the weights again
            runs[threads].append(rehearse(step, threads))
        if options.check:
            real.append(real_seconds(step))
    steps = {threads: typical(runs[threads]) for threads in counts}
    seconds = {n: sum(segment.projected(n) for segment in steps[n]) for n in counts}
    print(f"{name}: {seconds[1] * 1e3:.1f} ms on one thread")
    for n in options.threads:
        print(f"  {n} threads: {seconds[n] * 1e3:.2f} ms, {seconds[1] / seconds[n]:.1f}x")
        if options.sites:
            print_sites(steps[n], steps[1], n, options.sites)
    if real:
        projected = [sum(s.projected(options.check) for s in run) for run in runs[options.check]]
        ratio = median(a / b for a, b in zip(projected, real, strict=True))
        print(f"  really {median(real) * 1e3:.2f} ms; the projection is {ratio:.2f} of that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rounds", type=int, default=7, help="rehearsals of each thread count")
    parser.add_argument("--sites", type=int, default=0, metavar="N", help="show the N worst sites")
    parser.add_argument("--check", type=int, metavar="P", help="compare with P real threads")
    options = parser.parse_args()
    options.threads = [options.check] if options.check else options.threads
    # OpenMP reads its thread count as it loads.
    wanted = {"OMP_NUM_THREADS": str(options.check or 1)}
    if not wanted.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | wanted))
    gluon_mp.amp.init("bfloat16", layout_optimization=True)
    for name in options.workloads:
        project(name, options)


if __name__ == "__main__":
    main()
