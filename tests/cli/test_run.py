"""`gluon-mp run` behaves as `python` does, with mixed precision on."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gluon_mp._cli import main
from gluon_mp._native import loader, machine

ROOT = str(Path(__file__).parents[2])
RUN = ["-m", "gluon_mp", "run"]
LAYER = """
import mxnet as mx
layer = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
layer.initialize(mx.init.Constant(1 / 3))
layer.hybridize()
def third():
    return layer(mx.nd.ones((1, 1))).asscalar().item()
"""


@pytest.fixture
def python(tmp_path):
    def run(script, *words, text="", **environment):
        (tmp_path / "program.py").write_text(script)
        env = {**os.environ, "PYTHONPATH": ROOT, **environment}
        options = {"capture_output": True, "text": True, "timeout": 200}
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=env, input=text, **options
        )

    return run


@pytest.mark.parametrize("command", [["program.py"], ["-m", "program"], ["-c", "import program"]])
def test_the_program_sees_what_python_gives_it(python, command):
    script = """
import json, sys
print(json.dumps([sys.argv, sys.path, __name__, __file__, input(), "mxnet" in sys.modules]))
raise KeyError("its own")
"""
    words = [*command, "--threads", "-m", "a b", "--", "--help"]
    plain, ours = (python(script, *start, *words, text="typed\n") for start in ([], RUN))
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert (ours.returncode, ours.stderr.splitlines()[:-1]) == (1, plain.stderr.splitlines())


def test_signals_and_another_sitecustomize_reach_it(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 7")
    script = """
import os, signal, sitecustomize
print(sitecustomize.MARK, os.environ["OMP_NUM_THREADS"], flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""
    done = python(
        script, *RUN, "--threads", "3", "program.py", PYTHONPATH=f"{ROOT}:{tmp_path}/site"
    )
    assert (done.stdout, done.returncode) == ("7 3\n", -signal.SIGTERM)


def test_a_stock_program_and_its_workers_are_mixed_and_it_reports(python, tmp_path):
    script = f"""{LAYER}
if __name__ == "__main__":
    import multiprocessing
    from mxnet.contrib import amp
    amp.init()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(third(), pool.apply(third))
    trainer = mx.gluon.Trainer(layer.collect_params(), "adam")
    amp.init_trainer(trainer)
    for x in (1, float("nan"), 1):
        with mx.autograd.record():
            with amp.scale_loss(layer(mx.nd.full((1, 1), x)), trainer) as loss:
                loss.backward()
        trainer.step(1)
    layer.save_parameters("net.params")
    trainer.save_states("net.states")
    print(layer.weight.data().dtype.names, mx.nd.load("net.params")["weight"].dtype.__name__)
    raise SystemExit(3)
"""
    done = python(script, *RUN, "--opt-level", "O2", "program.py")
    assert done.stdout.split() == ["0.333984375"] * 2 + ["('bfloat16',)", "float32"], done.stderr
    assert done.returncode == 3 and b"gluon_mp" not in (tmp_path / "net.states").read_bytes()
    assert "in bfloat16: FullyConnected" in done.stderr and "1 of 3 checked steps" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-guard"]])
def test_the_guard_is_on_unless_it_is_turned_off(python, flags):
    script = """
import mxnet as mx
layer = mx.gluon.nn.Dense(1, in_units=1, bias_initializer=mx.init.Constant(-1000))
layer.initialize(mx.init.One())
layer.hybridize()
print(layer(mx.nd.array([[1000.5], [1001]])).sum().asscalar())
"""
    done = python(script, *RUN, *flags, "program.py")
    assert float(done.stdout) == (0 if flags else 1.5), done.stderr
    assert ("keeping dense0 in float32" in done.stderr) == (not flags)
    assert done.stderr.count("--no-guard") == (0 if flags else 2)  # the warning, and the summary


def test_a_float32_program_that_clips_gets_float32s_update_in_float16(python):
    script = """
import json, mxnet as mx
mx.random.seed(0)
net = mx.gluon.nn.HybridSequential()
net.add(*(mx.gluon.nn.Dense(32, "tanh", in_units=32, use_bias=False) for _ in range(3)))
net.initialize(mx.init.Xavier())
net.hybridize()
params = net.collect_params().values()
start = net[0].weight.data().copy()
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e6})
for _ in range(3):
    with mx.autograd.record():
        loss = (net(mx.nd.random.normal(shape=(64, 32))) ** 2).mean() * 1e-6
    loss.backward()
    assert mx.gluon.utils.clip_global_norm([param.grad() for param in params], 1e-7) > 1e-7
    trainer.step(1)
print(json.dumps((net[0].weight.data() - start).asnumpy().tolist()))
"""
    done = [python(script, *RUN, "--target-dtype", d, "program.py") for d in ("float32", "float16")]
    stock, ours = (np.array(json.loads(each.stdout)) for each in done)
    assert 0 < np.linalg.norm(ours - stock) < 0.002 * np.linalg.norm(stock)
    assert "0 of 3 checked steps were skipped" in done[1].stderr


def test_float32_only_makes_mxnet_importable(python):
    script = f"""{LAYER}
trainer = mx.gluon.Trainer(layer.collect_params(), "sgd")
print(third(), type(trainer) is mx.gluon.Trainer, type(trainer.optimizer) is mx.optimizer.SGD)
"""
    done = python(script, *RUN, "--target-dtype", "float32", "program.py")
    assert done.stdout == "0.3333333432674408 True True\n", done.stderr
    assert "gluon-mp" not in done.stderr


def test_a_program_may_call_init_itself(python):
    script = f"from gluon_mp import amp\namp.init('float16'){LAYER}print(third())"
    done = python(script, *RUN, "program.py")
    assert done.stdout == "0.333251953125\n"
    assert "own amp.init" in done.stderr and "--" not in done.stderr  # no flag would help


def test_a_script_on_the_path_runs_by_its_name(python, tmp_path):
    (tool := tmp_path / "bin/serve").parent.mkdir()
    tool.write_text("#!/usr/bin/env python3\nimport sys\nprint(sys.argv[1:])")
    tool.chmod(0o755)
    assert python("", *RUN, "serve", "--port", PATH=str(tool.parent)).stdout == "['--port']\n"


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "give a script"),
        (["nowhere.py"], "no script nowhere.py"),
        (["python3", __file__], "leave that word out"),
        (["sh", "train.sh"], "is not a Python script"),
        (["-m", "no_such_module"], "no module named no_such_module"),
        (["-c"], "-c needs the code"),
        (["--fp32-ops", "Convolution,Conv2D", __file__], "no operator 'Conv2D'"),
        (["--target-dtype", "float32", "--verify", __file__], "--verify has no effect"),
        (["--fast", __file__], "--fast"),
        (["--threads", "0", __file__], "at least 1"),
        (["--opt-level", "02", __file__], "the letter O"),
        (["--target-dtype", "float8", __file__], "float8"),
        (["--target-dtype", "float64", __file__], "bfloat16, float16 or float32"),
        (["--target-dtype", "float32", "--opt-level", "O2", __file__], "--opt-level has no effect"),
        (["--target-dtype", "bfloat16", __file__], "no bfloat16 on a GPU"),
    ],
)
def test_a_mistake_gets_one_line_before_the_program_starts(words, cause, capsys, monkeypatch):
    monkeypatch.setattr(machine, "gpu_count", lambda: 1)
    monkeypatch.setattr(os, "execve", None)
    with pytest.raises(SystemExit) as stop:
        main.main(["run", *words])
    (line,) = (capsys.readouterr().err or stop.value.code).splitlines()
    assert cause in line


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
def test_the_storage_flags_reach_the_programs_trainer(python):
    script = """
import mxnet as mx
layer = mx.gluon.nn.Dense(64, in_units=64, use_bias=False)
layer.initialize()
trainer = mx.gluon.Trainer(layer.collect_params(), "adam")
with mx.autograd.record():
    loss = layer(mx.nd.ones((1, 64)))
loss.backward()
trainer.step(1)
master, moments = trainer._updaters[0].states[0]
print(sum(part.words.size for part in (master, *moments)) * 4 / 64**2)
"""
    flags = ["--opt-level", "O2", "--master", "compact", "--state-dtype", "int8"]
    assert python(script, *RUN, *flags, "program.py").stdout == "3.125\n"


@pytest.mark.parametrize(
    "start, step, cause",
    [
        (
            "trainer = mx.gluon.Trainer(layer.collect_params(), 'sgd', {'learning_rate': 1e-4})\n"
            "grads = [layer.weight.grad()]",
            "mx.gluon.utils.clip_global_norm(grads, 1), trainer.step(1)",
            "handed out their arrays",
        ),
        ("", "layer.weight.data()[:] -= 1e-6 * layer.weight.grad()", "has no Trainer"),
    ],
)
def test_o2_leaves_weights_that_the_program_handles_itself_in_float32(python, start, step, cause):
    script = f"""{LAYER}
{start}
with mx.autograd.record():
    layer(mx.nd.full((1, 1), 100)).backward()
{step}
print(layer.weight.data().asnumpy().item())
"""
    done = python(script, *RUN, "--opt-level", "O2", "program.py")
    assert float(done.stdout) == pytest.approx(1 / 3 - 1e-4, abs=1e-7) and cause in done.stderr


FRAGILE = """
import mxnet as mx
mx.random.seed(0)
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(16), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dropout(0.2))
net.add(mx.gluon.nn.Dense(16, "tanh"), mx.gluon.nn.Dense(2))
net.initialize(mx.init.Xavier())
net.hybridize()
net(mx.nd.zeros((1, 8)))
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
for _ in range(2):
    x = mx.nd.random.normal(1000, 1, (32, 8))
    with mx.autograd.record():
        loss = mx.gluon.loss.L2Loss()(net(x), mx.nd.ones((32, 2)))
    loss.backward()
    trainer.step(32)
print(loss.sum().asscalar(), net[1].running_mean.data().sum().asscalar())
"""


def test_the_reports_leave_the_program_as_it_was_and_their_remedy_works(python):
    plain = python(FRAGILE, *RUN, "--no-guard", "program.py")
    reported = python(FRAGILE, *RUN, "--no-guard", "--explain", "--verify", "program.py")
    assert reported.stdout == plain.stdout != "" and reported.stderr.endswith(plain.stderr)
    assert reported.stderr.count("Verdict:") == 1 and "NOT OK" in reported.stderr
    remedy = re.search(r"Without editing the program: (--keep-fp32 \S+)", reported.stderr)[1]
    mended = python(
        FRAGILE, *RUN, "--no-guard", "--verify", *f"{remedy},typo".split(), "program.py"
    )
    assert "\nOK: " in mended.stderr and "no effect for typo:" in mended.stderr


def test_a_module_and_a_model_that_only_predicts_get_reports(python):
    script = f"""{LAYER}
layer(mx.nd.array([[1], [2]]))
scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="scores")
batches = mx.io.NDArrayIter(mx.nd.random.normal(shape=(16, 8)), mx.nd.arange(16) % 3, 8)
mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax")).fit(batches, num_epoch=2)
"""
    text = python(script, *RUN, "--explain", "--verify", "program.py").stderr
    block, module = text.split("gluon-mp: a Module, in training:")
    assert "dense0, in inference" in block and "output 0: relative error 0.002" in block
    assert "scores_weight: gradient cosine" in module and "Verdict:" in module


def test_fp32_ops_wins_over_the_programs_lists(python):
    code = "from mxnet.contrib import amp\namp.init('float16', ['FullyConnected'])"
    code += f"{LAYER}print(third())"
    done = python("", *RUN, "--fp32-ops", "FullyConnected", "-c", code)
    assert done.stdout == "0.3333333432674408\n" and "out of --fp32-ops" in done.stderr


def test_the_summarys_remedy_for_a_product_in_float32_works(python):
    script = """
import mxnet as mx
with mx.autograd.record():
    print(mx.nd.dot(mx.nd.full((1, 1), 1 / 3), mx.nd.ones((1, 1))).asscalar().item())
"""
    before = python(script, *RUN, "program.py")
    remedy = re.search(r"--target-precision-ops \S+", before.stderr)[0]
    after = python(script, *RUN, *remedy.split(), "program.py")
    assert (before.stdout, after.stdout) == ("0.3333333432674408\n", "0.333984375\n")
