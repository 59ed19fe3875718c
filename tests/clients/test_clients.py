"""Other people's programs, each plain and under `gluon-mp run`. `make test-clients` runs these."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("gluonts", reason="`make test-clients` builds an environment that has it")
from tests.clients.forecasters import ESTIMATORS

HERE = Path(__file__).parent
SIDES = {"plain": [], "run": ["-m", "gluon_mp", "run"]}


def python(side, *words, **options):
    env = {**os.environ, "PYTHONPATH": str(HERE.parents[1])}
    command = [sys.executable, *SIDES[side], *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3000, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    assert ("gluon-mp: in bfloat16" in done.stderr) == (side == "run")
    return done


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecasts")
    for side in SIDES:
        python(side, HERE / "forecasters.py", folder / side)
    return [json.loads((folder / side).read_text()) for side in SIDES]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_gluonts_estimator_trains_and_forecasts_alike(name, forecasts):
    """Dropout and sampling draw other numbers on the two sides, so they agree only so far."""
    plain, ours = (side[name] for side in forecasts)
    if "error" in plain:
        pytest.skip(f"it fails on stock: {plain['error']}")
    assert "error" not in ours, ours
    np.testing.assert_allclose(ours["loss"], plain["loss"], rtol=0.05)
    assert (
        abs(ours["median"] - plain["median"]) <= 0.02 * abs(plain["median"]) + 0.2 * plain["spread"]
    )
    assert ours["distinct"] >= 0.9 * plain["distinct"]
    assert ours.get("incoherence", 0) < 1e-4


def test_gluonnlp_fine_tunes_alike():
    plain, ours = (json.loads(python(side, HERE / "fine_tuning.py").stdout) for side in SIDES)
    np.testing.assert_allclose(ours[:5], plain[:5], rtol=0.02)
    assert max(plain[-5:] + ours[-5:]) < plain[0] / 5


def test_sockeye_trains_and_translates_alike(tmp_path):
    generator = np.random.default_rng(0)
    lines = [
        " ".join(map(str, generator.integers(10, size=generator.integers(2, 7))))
        for _ in range(1050)
    ]
    for name, part in (("train", lines[:1000]), ("test", lines[1000:])):
        (tmp_path / name).write_text("\n".join(part) + "\n")
    flags = """
        -s train -t train -vs test -vt test --use-cpu --num-layers 1 --transformer-model-size 64
        --num-embed 64 --transformer-attention-heads 4 --transformer-feed-forward-num-hidden 128
        --batch-size 32 --batch-type sentence --max-updates 400 --checkpoint-interval 400
        --initial-learning-rate 0.003 --decode-and-evaluate 0 --label-smoothing 0
        --transformer-dropout-attention 0 --transformer-dropout-act 0
        --transformer-dropout-prepost 0 --disable-device-locking
    """.split()  # noqa: SIM905
    perplexities = []
    for side in SIDES:
        python(side, "-m", "sockeye.train", *flags, "-o", side, cwd=tmp_path)
        metrics = (tmp_path / side / "metrics").read_text()
        perplexities.append(float(re.findall(r"perplexity-val=([\d.]+)", metrics)[-1]))
    assert perplexities[1] < 1.1 * perplexities[0] < 2
    # Both sides translate with what was trained under `run`, so its files are stock's.
    translate = ["-m", "sockeye.translate", "-m", "run", "-i", "test", "--use-cpu"]
    plain, ours = (python(side, *translate, cwd=tmp_path).stdout.splitlines() for side in SIDES)
    assert np.mean(np.array(plain) == np.array(ours)) >= 0.95
    assert np.mean(np.array(ours) == np.array(lines[1000:])) >= 0.7
