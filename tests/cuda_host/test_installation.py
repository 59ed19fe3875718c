"""Importing MXNet's GPU wheels, and what `gluon-mp info` says about them."""

import os
from pathlib import Path

import pytest

from gluon_mp._cli.main import main
from tests.cuda_host.build import build
from tests.cuda_host.support import python

USE_THE_GPU = "import gluon_mp, mxnet as mx; print(mx.nd.ones(1, mx.gpu()).asscalar())"
FUSE = """
import gluon_mp, mxnet as mx
graph = mx.sym.var("x").exp().sqrt().bind(mx.gpu(), [mx.nd.ones(4, mx.gpu())])
graph.forward()[0].wait_to_read()
"""


@pytest.mark.parametrize("version, is_too_old", [("8906", False), ("8005", True)])
def test_only_a_cudnn_older_than_the_wheels_is_reported(monkeypatch, version, is_too_old):
    monkeypatch.delenv("MXNET_CUDNN_LIB_CHECKING")  # this process's import has set it
    done = python("-c", USE_THE_GPU, CUDA_STAND_IN_CUDNN=version)
    assert done.stdout == "1.0\n"
    assert "cuDNN lib mismatch" in done.stderr if is_too_old else done.stderr == ""


@pytest.mark.parametrize("driver, works", [("11020", False), ("11080", True)])
def test_info_asks_for_the_driver_that_fused_kernels_need(monkeypatch, capsys, driver, works):
    monkeypatch.setenv("CUDA_STAND_IN_DRIVER", driver)
    assert (python("-c", FUSE).returncode == 0) == works
    main(["info"])
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note")]
    assert len(notes) == (not works)
    if not works:
        assert all(x in notes[0] for x in ("supports CUDA 11.2", "CUDA 11.8", "MXNET_USE_FUSION=0"))
        monkeypatch.setenv("MXNET_USE_FUSION", "0")
        assert python("-c", FUSE).returncode == 0
        main(["info"])
        assert "note" not in capsys.readouterr().out


def test_horovods_build_can_import_mxnet_under_the_manuals_command(tmp_path):
    """Its CMake starts a Python that imports MXNet, and does not find NVIDIA's wheels by itself."""
    probe = "import mxnet; print(mxnet.__version__)"
    assert "cannot open shared object file" in python("-c", probe).stderr
    script = tmp_path / "pip.py"
    script.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {probe!r}])")
    assert python("-m", "gluon_mp", "run", "--target-dtype", "float32", script).stdout == "1.9.1\n"


@pytest.mark.skipif(
    "MXNET_CU117" not in os.environ,
    reason="run `pip install --no-deps --target DIR mxnet-cu117`, and set MXNET_CU117=DIR",
)
def test_the_wheel_for_cuda_11_7_loads_from_nvidias_wheels(tmp_path, monkeypatch):
    wheel, stand_in = Path(os.environ["MXNET_CU117"]), tmp_path / "stand-in"
    build(wheel / "mxnet/libmxnet.so", stand_in)
    # This makes a path like site-packages, with that wheel in place of mxnet-cu112.
    packages = tmp_path / "packages"
    packages.mkdir()
    installed = Path(pytest.__file__).parents[1]
    paths = [*(x for x in installed.iterdir() if "mxnet" not in x.name), *wheel.iterdir()]
    for name, path in {path.name: path for path in paths}.items():
        (packages / name).symlink_to(path)
    monkeypatch.delenv("MXNET_CUDNN_LIB_CHECKING")
    variables = {"PYTHONPATH": str(packages), "LD_LIBRARY_PATH": str(stand_in)}
    done = python("-S", "-c", USE_THE_GPU, **variables)
    assert (done.stdout, done.stderr) == ("1.0\n", "")
    (stand_in / "libcusparse.so.11").unlink()
    assert (
        "pip install 'nvidia-cusparse-cu11'" in python("-S", "-c", USE_THE_GPU, **variables).stderr
    )
