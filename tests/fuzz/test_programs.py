"""A seeded slice of the generated programs, and checks of the generator itself."""

from contextlib import closing

import numpy as np
import pytest

from gluon_mp._native import loader
from tests.fuzz import methods
from tests.fuzz.gluon_programs import calls_program
from tests.fuzz.judge import Judge, leaves, report
from tests.fuzz.programs import program

pytestmark = pytest.mark.skipif(bool(loader.absence()), reason="no native core")
SLICE = 50


@pytest.fixture(scope="module")
def judge():
    with closing(Judge()) as judge:
        yield judge


def agreed(judge, source, name):
    verdict = judge.verdict(source)
    assert not verdict.differences, f"{name}\n{report(source, verdict)}"
    return verdict


@pytest.mark.parametrize("first", range(0, 6 * SLICE, SLICE))
def test_generated_programs_run_as_on_stock(judge, first):
    verdicts = [
        agreed(judge, program(seed), f"python -m tests.fuzz --only {seed}")
        for seed in range(first, first + SLICE)
    ]
    assert sum(verdict.is_native for verdict in verdicts) > 0.85 * SLICE


@pytest.mark.parametrize("records", [False, True])
def test_every_method_takes_a_deferred_value_as_on_stock(judge, records):
    calls = methods.all_calls()
    for start in range(0, len(calls), 40):
        source = calls_program(calls[start : start + 40], records)
        assert agreed(judge, source, "These calls differ:").is_native


def test_every_method_is_called_with_arguments_that_stock_accepts(judge):
    refused = [
        call
        for call in methods.all_calls()
        if judge.stock.run(calls_program([call], records=".backward(" in call)).messages
    ]
    assert refused == []


def test_an_error_of_a_quarter_in_one_array_is_found(judge):
    random, found = np.random.default_rng(0), []
    for source in map(program, range(2, 6)):
        ours, reference = judge.mixed.run(source), judge.stock.run(source)
        values = leaves(ours.observed)
        arrays = {k: x for k, x in values.items() if isinstance(x, np.ndarray) and x.ndim}
        keys = [k for k, x in arrays.items() if x.dtype == np.float32 and np.abs(x).max() > 0.1]
        for key in keys:
            values[key] = values[key] * np.float32(random.choice([0.75, 1.25]))
        differences = judge.differences(source, ours._replace(observed=values), reference)
        found += [key in differences for key in keys]
    assert len(found) > 40 and np.mean(found) > 0.95


def test_a_crash_is_a_finding_and_the_worker_starts_again(judge):
    crash = "import os\nif STATIC: os.abort()"  # only the side under test has STATIC set
    assert "crashes" in str(judge.verdict(crash).differences)
    assert agreed(judge, program(3), "After the crash:").is_native
