"""The commands' thread count, on a made-up machine of 16 cores with two CPUs each."""

import os
import subprocess
import sys

import pytest

from gluon_mp._cli import threads
from gluon_mp._cli.main import main
from gluon_mp._native import cores

LAUNCHER = 77
ALL = range(32)
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def v2(group, limits):
    files = {f"sys/fs/cgroup/{folder}/cpu.max": text for folder, text in limits.items()}
    groups = {f"proc/{process}/cgroup": f"0::{group}\n" for process in ("self", LAUNCHER)}
    return {"proc/self/mountinfo": V2, **groups, **files}


def v1(group, root, limits):
    files = {
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_{name}_us": f"{value}\n"
        for folder, quota in limits.items()
        for name, value in (("quota", quota), ("period", 100000))
    }
    groups = f"5:cpuset:/other\n4:cpu,cpuacct:{group}\n0::/\n"
    return {"proc/self/mountinfo": V1.format(root), "proc/self/cgroup": groups, **files}


def mpi(ranks):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": str(ranks)}


def srun(tasks, cpus, **more):
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_CPUS_ON_NODE": str(cpus), **more}


#: The expected count, and what differs from a process that has the whole machine.
CASES = {
    "the whole machine": (16, {}),
    "taskset": (3, {"cpus": range(6)}),
    "a container": (4, {"files": v2("/", {"": "400000 100000\n"})}),
    "no quota": (16, {"files": v2("/a", {"a": "max 100000\n"})}),
    "a fraction of a CPU": (1, {"files": v2("/", {"": "25000 50000\n"})}),
    "a slice above the service": (
        2,
        {"files": v2("/a/b/c", {"a": "250000 100000", "a/b": "max 100000", "a/b/c": "8000 1000"})},
    ),
    "version 1, nested": (3, {"files": v1("/a/b", "/", {"": -1, "a": 300000, "a/b": 600000})}),
    "version 1 in Docker": (5, {"files": v1("/docker/f00", "/docker/f00", {"": 500000})}),
    "unbound MPI ranks": (4, {"variables": mpi(4)}),
    "a rank bound to its cores": (4, {"variables": mpi(4), "cpus": range(8)}),
    "ranks bound to a socket": (4, {"variables": mpi(4), "cpus": range(16)}),
    "MPICH": (8, {"variables": {"MPI_LOCALNRANKS": "2"}}),
    "Horovod under taskset": (
        2,
        {"variables": {"HOROVOD_LOCAL_SIZE": "2"}, "cpus": range(8), "launcher": range(8)},
    ),
    "ranks in one container": (3, {"variables": mpi(2), "files": v2("/", {"": "6000 1000"})}),
    "a launcher out of sight": (8, {"variables": mpi(2), "launcher": None}),
    "more ranks than cores": (1, {"variables": mpi(64)}),
    "srun, bound": (4, {"variables": srun("4", 32), "cpus": range(8)}),
    "srun, on part of a node": (2, {"variables": srun("2", 8), "cpus": range(8)}),
    "srun, on its last node": (8, {"variables": srun("4(x3),2", 32, SLURM_NODEID="3")}),
    "--cpus-per-task": (3, {"variables": {"SLURM_CPUS_PER_TASK": "6"}}),
    "a batch script is one process": (16, {"variables": {"SLURM_TASKS_PER_NODE": "4"}}),
    "mpirun in a Slurm job": (4, {"variables": srun("1", 32) | mpi(4)}),
    "the user's count": (24, {"variables": {"OMP_NUM_THREADS": "24", **mpi(4)}, "cpus": [0]}),
    "the user's list": (6, {"variables": {"OMP_NUM_THREADS": "6,2"}}),
    "nonsense": (16, {"variables": {"OMP_NUM_THREADS": "0", "HOROVOD_LOCAL_SIZE": "many"}}),
}


class Started(Exception):
    pass


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def start(program, words, environment):
        started = Started(environment["OMP_NUM_THREADS"])
        started.spin_count = environment.get("GOMP_SPINCOUNT")
        raise started

    def make(cpus=ALL, launcher=ALL, variables=(), files=()):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = {siblings.format(n): f"{n & ~1}-{n | 1}\n" for n in ALL} | dict(files)
        files[f"proc/{os.getpgrp()}/status"] = f"Pid:\t5\nPPid:\t{LAUNCHER if launcher else 0}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cores, "_ROOT", tmp_path)
        monkeypatch.setattr(cores, "allowed_cpus", lambda: set(cpus))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(launcher if pid else cpus))
        monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: None)
        monkeypatch.setattr(os, "execve", start)
        prefixes = "OMP", "GOMP", "SLURM", "HOROVOD"
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            monkeypatch.delenv(name)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)

    return make


@pytest.mark.parametrize("case", CASES)
def test_the_count_respects_affinity_quotas_and_ranks(machine, case):
    expected, setting = CASES[case]
    machine(**setting)
    assert threads.thread_count() == expected


def test_every_command_takes_that_count(machine, monkeypatch, capsys):
    machine(**CASES["ranks in one container"][1])
    main(["info"])
    assert "\nthreads              3 " in capsys.readouterr().out
    for words in (["run", __file__], ["check"], ["export"], ["classify"], ["predict"]):
        monkeypatch.setattr(sys, "argv", ["gluon-mp", *words])
        with pytest.raises(Started, match=r"^3$"):
            main()
    with pytest.raises(Started, match=r"^5$"):
        main(["run", "--threads", "5", __file__])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "5M"}, "5M"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_commands_shorten_the_spin_unless_the_user_has_chosen(machine, variables, expected):
    machine(variables=variables)
    with pytest.raises(Started) as raised:
        main(["run", __file__])
    assert raised.value.spin_count == expected


def test_the_users_count_needs_no_restart(machine):
    machine(variables={"OMP_NUM_THREADS": "5"})
    threads.use_threads()
    with pytest.raises(Started, match=r"^2$"):
        threads.use_threads(2)


def test_the_count_is_set_before_openmp_loads_and_pinning_loses_no_cpu():
    code = """
import ctypes, sys
from gluon_mp.commands import use_threads
use_threads(3)
openmp = ctypes.CDLL("libgomp.so.1")
print(openmp.omp_get_max_threads(), openmp.omp_get_num_procs(), sys.argv[1], input())
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    env["OMP_PROC_BIND"] = "true"
    command = [sys.executable, "-c", code, "--flag"]
    result = subprocess.run(command, env=env, input="typed", capture_output=True, text=True)
    assert result.stdout == f"3 {len(os.sched_getaffinity(0))} --flag typed\n", result.stderr
