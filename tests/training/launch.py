"""Runs a command as the ranks of a cluster that listens on 127.0.0.1 alone."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    extra = {name: str(value) for name, value in variables.items()}
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **extra}


def run_all(jobs, timeout=300):
    """Runs (command, variables) pairs together. If one fails or time is up, it ends the rest."""
    processes = []
    try:
        for command, variables in jobs:
            processes.append(subprocess.Popen(command, env=environment(**variables)))
        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            assert time.monotonic() < deadline, f"still running after {timeout} s: {codes}"
            time.sleep(0.05)
        assert not any(codes), f"exit codes {codes}"
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


def dist_sync(command, workers=2):
    """A scheduler, a server, and `command` once for each worker."""
    ports = _free_ports(2 + workers)
    shared = {
        "DMLC_PS_ROOT_URI": HOST,
        "DMLC_PS_ROOT_PORT": ports[0],
        "DMLC_NODE_HOST": HOST,
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": 1,
        "DMLC_NUM_WORKER": workers,
    }
    service = [sys.executable, "-c", "import gluon_mp"]
    roles = [("scheduler", service), ("server", service), *[("worker", command)] * workers]
    run_all(
        (job, {**shared, "DMLC_ROLE": role, "PORT": port})
        for (role, job), port in zip(roles, ports, strict=True)
    )


def horovod(command, ranks=2):
    """What `horovodrun --gloo` does, but for its rendezvous on every interface."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http import http_server

    slots = hosts.get_host_assignments(hosts.parse_hosts(f"{HOST}:{ranks}"), ranks)
    with http_server.RendezvousHTTPServer((HOST, 0), http_server.RendezvousHandler, 0) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shared = gloo_run.create_run_env_vars(HOST, ["lo"], server.server_port)
        try:
            run_all((command, {**shared, **gloo_run.create_slot_env_vars(s)}) for s in slots)
        finally:
            server.shutdown()
