"""Runs a program on both sides, and decides whether rounding explains their differences."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

#: A result this close to stock's is right: four times bfloat16's largest rounding error.
TOLERANCE = 2.0**-6
#: Any other has to be within `MARGIN` times the farthest of this many runs of the control.
CONTROLS, MARGIN = 24, 1.5
#: Seconds after which a program hangs. Most take a twentieth of one.
PATIENCE = 60
#: Stock keeps a kernel for each shape that it has seen, so a worker is replaced after this many.
RUNS_PER_WORKER = 3000
#: The key of the error that ended a program, if one did.
END = 0, "outcome", 1
#: See `intended.py`.
_WITHOUT_ONEDNN = {
    "MXNET_MKLDNN_ENABLED": "0",
    "MXNET_USE_MKLDNN_RNN": "0",
    "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0",
}


class Died(Exception):
    """A worker has crashed or hung."""


class Run(NamedTuple):
    #: By line number, label and repetition.
    observed: dict
    messages: dict
    is_native: bool


class Worker:
    def __init__(self, side, checkout=None, env=None):
        self.side, self.checkout, self.env, self.process = side, checkout, env or {}, None

    def _start(self):
        self.connection, theirs = multiprocessing.Pipe()
        self.log, self.runs = tempfile.TemporaryFile("w+"), 0  # noqa: SIM115 (`stop` closes it)
        command = [sys.executable, "-m", "tests.fuzz.worker", self.side, str(theirs.fileno())]
        # The suite verifies each compiler pass, and users do not.
        env = {name: value for name, value in os.environ.items() if name != "GLUON_MP_VERIFY"}
        env = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"} | env
        with theirs:
            self.process = subprocess.Popen(
                [*command, *([self.checkout] if self.checkout else [])],
                cwd=Path(__file__).parents[2],
                env=env | self.env,
                pass_fds=[theirs.fileno()],
                stdout=self.log,
                stderr=self.log,
            )

    def run(self, source, **options):
        if self.process and self.runs >= RUNS_PER_WORKER:
            self.stop()
        if not self.process:
            self._start()
        self.runs += 1
        try:
            self.connection.send({"source": source, **options})
            if self.connection.poll(PATIENCE):
                return Run(*self.connection.recv())
            fate = "hangs"
        except (EOFError, OSError):
            fate = f"crashes with status {self.process.wait()}"
        raise Died(f"{fate}\n{self.stop()[-1500:]}")

    def stop(self):
        """Ends the process, and returns what it printed."""
        if not self.process:
            return ""
        self.process.kill()
        self.process.wait()
        self.process = None
        with self.connection, self.log:
            self.log.seek(0)
            return self.log.read()


class Verdict(NamedTuple):
    #: A description of each difference, by its key. Empty if the sides agree.
    differences: dict
    is_native: bool = False
    #: Why the program proves nothing, if so: mostly, stock could not run it to its end.
    void: str = ""


def leaves(observed):
    """Each array or string by itself, with its positions in any lists added to its key."""
    found = {}
    for key, value in observed.items():
        if isinstance(value, list):
            found |= leaves({(*key, i): item for i, item in enumerate(value)})
        else:
            found[key] = value
    return found


def distance(actual, expected):
    """The relative error in the L2 norm and in the maximum norm; infinite if they are unlike."""
    unlike = np.full(2, np.inf)
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return np.zeros(2) if type(actual) is type(expected) and actual == expected else unlike
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return unlike
    if np.array_equal(actual, expected):
        return np.zeros(2)
    # The sign of an infinity is often that of a zero, which neither side promises.
    if any((test(actual) != test(expected)).any() for test in (np.isnan, np.isinf)):
        return unlike
    actual, expected = (x[np.isfinite(x)].astype("float64") for x in (actual, expected))
    if not expected.size:
        return np.zeros(2)
    # Where stock's result is all zeros, or float32's own noise, the error counts against 2^-7.
    norms = [
        (np.linalg.norm(actual - expected, n), np.linalg.norm(expected, n)) for n in (2, np.inf)
    ]
    return np.array([error / max(size, 2.0**-7) for error, size in norms])


def _describe(value, other):
    """For an array, a few elements from the one at which it differs most from `other`."""
    if not isinstance(value, np.ndarray):
        return str(value)
    start = 0
    if isinstance(other, np.ndarray) and value.shape == other.shape and value.size:
        start = np.argmax(np.nan_to_num(np.abs(value.astype("float64") - other)))
    elements = np.array2string(value.ravel()[start : start + 6], precision=4)
    return f"{value.dtype}{list(value.shape)}, from element {start}: {elements}"


class Judge:
    def __init__(self, checkout=None):
        """`checkout` is a folder with another version of gluon_mp to test."""
        self.stock, self.mixed = Worker("stock", env=_WITHOUT_ONEDNN), Worker("mixed", checkout)

    def close(self):
        self.stock.stop()
        self.mixed.stop()

    def verdict(self, source, controls=CONTROLS):
        try:
            reference = self.stock.run(source)
        except Died as death:
            return Verdict({}, void=str(death))
        if END in reference.messages:
            return Verdict({}, void=f"{reference.observed[END]}: {reference.messages[END]}")
        try:
            ours = self.mixed.run(source)
        except Died as death:
            return Verdict({END: str(death)})
        try:
            differences = self.differences(source, ours, reference, controls)
            void = self._excuse(source, ours, reference) if differences else ""
        except Died as death:
            void = f"another run of stock {death}"
        return Verdict({}, void=void) if void else Verdict(differences, ours.is_native)

    def _excuse(self, source, ours, reference):
        """The two entries of `intended.py` that leave a program with nothing to show."""
        mine, theirs = _magnitudes(ours), _magnitudes(reference)
        has_more_infinities = np.isinf(mine).sum() > np.isinf(theirs).sum()
        overflows = has_more_infinities and (theirs[np.isfinite(theirs)] > 65504).any()
        if overflows and "amp.init('float16'" in source:
            return "its values are beyond float16's range"
        errors = [key for key in ours.messages if key not in reference.messages]
        if errors and ours.observed[errors[0]] == "raises MXNetError":
            with_onednn = Worker("stock")
            try:
                error = with_onednn.run(source, overwrites=False).messages.get(errors[0], "")
            finally:
                with_onednn.stop()
            if error.splitlines()[-1:] == ours.messages[errors[0]].splitlines()[-1:]:
                return f"with oneDNN it raises too, {error}"
        return ""

    def differences(self, source, ours, reference, controls=CONTROLS):
        actual, expected = leaves(ours.observed), leaves(reference.observed)
        readings = {True: expected}
        if "OVERWRITES" in source:
            readings[False] = leaves(self.stock.run(source, overwrites=False).observed)
        keys = [key for key in expected | actual if not _is_close(key, actual, readings.values())]
        for overwrites, reading in readings.items():
            keys = self._beyond_rounding(keys, actual, reading, source, overwrites, controls)
        found = {}
        for key in keys:
            mine, theirs = actual.get(key, "nothing"), expected.get(key, "nothing")
            error = distance(mine, theirs)[0]
            found[key] = "\n".join(
                [
                    f"differs by {error:.1%}" if np.isfinite(error) else "differs",
                    f"  stock: {_describe(theirs, mine)} {reference.messages.get(key, '')[-300:]}",
                    f"  ours:  {_describe(mine, theirs)} {ours.messages.get(key, '')[-600:]}",
                ]
            )
        return found

    def _beyond_rounding(self, keys, actual, expected, source, overwrites, controls):
        errors = {key: distance(actual.get(key), expected.get(key)) for key in keys}
        for seed in range(controls):
            if not any(np.isfinite(error).all() for error in errors.values()):
                break
            control = leaves(
                self.stock.run(source, overwrites=overwrites, noise_seed=seed).observed
            )
            for key, error in list(errors.items()):
                spread = distance(control.get(key), expected.get(key))
                if np.isfinite(spread).all() and (error <= TOLERANCE + MARGIN * spread).all():
                    del errors[key]
        return list(errors)


def _magnitudes(run):
    arrays = (x for x in leaves(run.observed).values() if isinstance(x, np.ndarray))
    return np.abs(np.concatenate([[0.0], *(x.astype("float64").ravel() for x in arrays)]))


def _is_close(key, actual, readings):
    return any((distance(actual.get(key), each.get(key)) <= TOLERANCE).all() for each in readings)


def report(source, verdict, most=4):
    """The program with line numbers, and its first differences."""
    lines = [f"{n:3} {line}" for n, line in enumerate(source.splitlines(), 1) if line.strip()]
    for (line, label, repetition, *position), text in list(verdict.differences.items())[:most]:
        place = f"line {line}, time {repetition}," if line else "the program's"
        lines.append(f"{place} {label or f'value {position}'} {text}")
    return "\n".join(lines)
