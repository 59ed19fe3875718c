"""Other people's programs, each plain and under `gluon-mp run`. `make test-clients` runs these."""

import functools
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
from tests.clients.textbook import MODELS

HERE = Path(__file__).parent
RUN = ["-m", "gluon_mp", "run", "--target-dtype"]
SIDES = {
    "plain": [],
    "bfloat16": [*RUN, "bfloat16"],
    "float16": [*RUN, "float16"],
    "float16-gpu": [*RUN, "float16", "-m", "tests.gpu.simulated"],
}


def python(side, module, *words, **options):
    env = {**os.environ, "PYTHONPATH": str(HERE.parents[1])}
    flag = [] if side.endswith("gpu") else ["-m"]
    command = [sys.executable, *SIDES[side], *flag, module, *map(str, words)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3000, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (f"gluon-mp: in {side.removesuffix('-gpu')}" in done.stderr) == (side != "plain")
    if not module.endswith("forecasters"):  # some of those read unscaled series
        assert "gluon_mp: keeping" not in done.stderr
    if side.endswith("gpu"):
        assert re.search(r"simulated device: [1-9]", done.stdout)
    return done


@pytest.fixture(params=list(SIDES)[1:])
def side(request):
    return request.param


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecasts")

    @functools.cache
    def of(side):
        python(side, "tests.clients.forecasters", folder / side)
        return json.loads((folder / side).read_text())

    return of


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_gluonts_estimator_trains_and_forecasts_alike(name, side, forecasts):
    """Dropout and sampling draw other numbers on the two sides, so they agree only so far."""
    plain, ours = forecasts("plain")[name], forecasts(side)[name]
    if "error" in plain:
        pytest.skip(f"it fails on stock: {plain['error']}")
    assert "error" not in ours, ours
    np.testing.assert_allclose(ours["loss"], plain["loss"], rtol=0.05)
    assert (
        abs(ours["median"] - plain["median"]) <= 0.02 * abs(plain["median"]) + 0.2 * plain["spread"]
    )
    assert ours["distinct"] >= 0.9 * plain["distinct"]
    assert ours.get("incoherence", 0) < 1e-4


@pytest.mark.parametrize("side", ["bfloat16", "float16"])
def test_gluonnlp_fine_tunes_alike(side):
    module = "tests.clients.fine_tuning"
    plain, ours = (json.loads(python(each, module).stdout) for each in ("plain", side))
    np.testing.assert_allclose(ours[:5], plain[:5], rtol=0.02)
    assert max(plain[-5:] + ours[-5:]) < plain[0] / 5


@pytest.fixture(scope="module")
def textbook():
    @functools.cache
    def of(side):
        return json.loads(python(side, "tests.clients.textbook").stdout.splitlines()[-1])

    return of


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", ["bfloat16", "float16"])
def test_a_d2l_model_trains_alike_in_numpy_mode(name, side, textbook):
    plain, ours = textbook("plain")[name], textbook(side)[name]
    assert plain[-1] < 0.9 * plain[0]
    np.testing.assert_allclose(ours[0], plain[0], rtol=0.02)
    np.testing.assert_allclose(ours, plain, atol=0.05 * plain[0])
    assert ours != plain  # some product has been rounded


def test_sockeye_trains_and_translates_alike(side, tmp_path):
    generator = np.random.default_rng(0)
    lines = [
        " ".join(map(str, generator.integers(10, size=generator.integers(2, 7))))
        for _ in range(1050)
    ]
    for name, part in (("train", lines[:1000]), ("test", lines[1000:])):
        (tmp_path / name).write_text("\n".join(part) + "\n")
    flags = """
        -s train -t train -vs test -vt test --num-layers 1 --transformer-model-size 64
        --num-embed 64 --transformer-attention-heads 4 --transformer-feed-forward-num-hidden 128
        --batch-size 32 --batch-type sentence --max-updates 400 --checkpoint-interval 50
        --initial-learning-rate 0.003 --decode-and-evaluate 0 --label-smoothing 0
        --transformer-dropout-attention 0 --transformer-dropout-act 0
        --transformer-dropout-prepost 0 --disable-device-locking
    """.split()  # noqa: SIM905
    perplexities = []
    for each in "plain", side:
        device = ["--device-ids", "0"] if each.endswith("gpu") else ["--use-cpu"]
        python(each, "sockeye.train", *flags, *device, "-o", each, cwd=tmp_path)
        metrics = (tmp_path / each / "metrics").read_text()
        perplexities.append(list(map(float, re.findall(r"perplexity-val=([\d.]+)", metrics))))
    # The runs stay together at first. Later each has spikes of its own, in float32 too, so compare
    # the best checkpoints, which Sockeye translates with.
    assert perplexities[1][0] == pytest.approx(perplexities[0][0], rel=0.02)
    assert min(perplexities[1]) < 1.1 * min(perplexities[0]) < 2
    # Both sides translate with what was trained under `run`, so its files are stock's.
    translate = ["sockeye.translate", "-m", side, "-i", "test", "--use-cpu"]
    plain, ours = (
        python(each, *translate, cwd=tmp_path).stdout.splitlines()
        for each in ("plain", side.removesuffix("-gpu"))
    )
    assert np.mean(np.array(plain) == np.array(ours)) >= 0.95
    assert np.mean(np.array(ours) == np.array(lines[1000:])) >= 0.7
