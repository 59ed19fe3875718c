import os
import shutil
import subprocess
import sys
from pathlib import Path


def run(code, **environment):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, *(code if isinstance(code, list) else ["-c", code])]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_a_missing_mxnet_comes_with_its_remedy():
    hidden = "import sys; sys.modules['mxnet'] = None; import gluon_mp"
    assert "pip install mxnet==1.9.1" in run(hidden).stderr


def test_two_mxnet_wheels_come_with_their_remedy(tmp_path):
    for wheel in ("mxnet", "mxnet_cu112"):
        (tmp_path / f"{wheel}-1.9.1.dist-info").mkdir()
        (tmp_path / f"{wheel}-1.9.1.dist-info/METADATA").write_text(
            f"Name: {wheel}\nVersion: 1.9.1"
        )
    result = run(f"import sys; sys.path.append({str(tmp_path)!r}); import gluon_mp")
    assert "pip uninstall -y mxnet mxnet-cu112" in result.stderr


def test_without_the_native_core_it_trains_and_says_so_once(tmp_path):
    script = """
import warnings; warnings.simplefilter("always")
import gluon_mp, mxnet as mx
gluon_mp.amp.init("bfloat16")
net = mx.gluon.nn.Dense(1, use_bias=False)
net.initialize(mx.init.One())
trainer = gluon_mp.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25})
for hybrid in (False, True):
    net.hybridize(hybrid)
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 1)))
    loss.backward()
    trainer.step(1)
print(net.weight.data().sum().asscalar())
"""
    result = run(script, GLUON_MP_LIBRARY_DIR=str(tmp_path), GLUON_MP_NATIVE="1")
    assert result.stdout.strip() == "0.5"
    assert result.stderr.count("running the portable lowering") == 1


def test_the_module_reports_on_the_machine():
    report = run(["-m", "gluon_mp"], DNNL_MAX_CPU_ISA="AVX2", OMP_NUM_THREADS="3").stdout
    assert "native arithmetic" not in report and "threads              3 on" in report


def test_the_oldest_safetensors_allowed_reads_bfloat16():
    assert '"safetensors>=0.4.1"' in (Path(__file__).parents[1] / "pyproject.toml").read_text()


def test_a_source_folder_that_hides_the_installed_core_is_named(tmp_path):
    root = Path(__file__).parents[1]
    shutil.copytree(root / "gluon_mp", tmp_path / "gluon_mp", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(root / "setup.py", tmp_path)
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\nimport gluon_mp\n"
    warning = run(
        code + "gluon_mp.astype(gluon_mp.array([1]), 'bf16')", GLUON_MP_LIBRARY_DIR=""
    ).stderr
    assert f"source folder, {tmp_path}" in warning and "g++" not in warning
