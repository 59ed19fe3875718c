"""Reads the stand-in's log, and runs commands on it."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from mxnet import nd

from gluon_mp._runtime.launch.guard import extra_pass

ROOT = Path(__file__).parents[2]


class Calls(list):
    """Lines of the log. Each has the GPU's number, then a function or "kernel" and its name."""

    def having(self, *words):
        return Calls(line for line in self if all(word in line for word in words))

    def on(self, gpu):
        return Calls(line for line in self if line.startswith(f"{gpu} "))


class CallLog:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        self.take()

    def take(self):
        """Waits for MXNet's engine, and returns the calls since the last `take`."""
        nd.waitall()
        calls = Calls(self.path.read_text().splitlines())
        self.path.write_text("")
        assert not calls.having(" invalid ")
        return calls


def without_guards_verdict():
    """A patch under which the guard runs its extra pass, but keeps no layer in float32.

    Most kernels compute nothing here, so the guard would judge whatever was left in memory.
    """
    return mock.patch.object(extra_pass, "fragile_layers", return_value={})


def python(*words, **variables):
    """Runs Python in the repository, with these environment variables added."""
    command, env = [sys.executable, *map(str, words)], os.environ | variables
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
