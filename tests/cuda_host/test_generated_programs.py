"""The programs of tests/fuzz on a GPU: what stock MXNet runs there must also run under gluon_mp.

Set GLUON_MP_PROGRAMS to run more than the first 100.
"""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.fuzz import programs
from tests.fuzz.judge import END, Worker
from tests.fuzz.models import Model

COUNT = int(os.getenv("GLUON_MP_PROGRAMS", 100))
#: These join the program's first line, so that the line numbers in errors stay right.
DEFAULT_TO_GPU = "mx.test_utils.set_default_context(mx.gpu()); "
NO_VERDICT = "from tests.cuda_host import support; support.without_guards_verdict().start(); "


class ModelWithHead(Model):
    """On a GPU the layers that produce outputs stay float32, and many models have no others."""

    def __init__(self, random):
        super().__init__(random)
        self.product(keeps_shape=True)
        self.product()


def for_gpu(source):
    source = source.replace("'bfloat16'", "'float16'").replace("mx.cpu(", "mx.gpu(")
    return DEFAULT_TO_GPU + source.replace("Module(symbol,", "Module(symbol, context=mx.gpu(),")


@pytest.fixture(scope="module")
def workers():
    # Without gluon_mp, MXNet finds NVRTC only on the library path.
    nvrtc = Path(importlib.util.find_spec("nvidia.cuda_nvrtc").origin).with_name("lib")
    path = {"LD_LIBRARY_PATH": f"{os.environ['LD_LIBRARY_PATH']}:{nvrtc}"}
    mixed, stock = Worker("mixed"), Worker("stock", env=path)
    yield mixed, stock
    mixed.stop()
    stock.stop()


def test_a_program_runs_in_float16_and_raises_only_where_stock_does(workers, log, monkeypatch):
    monkeypatch.setattr(programs, "Model", ModelWithHead)
    mixed, stock = workers
    failures, in_float16 = [], 0
    for seed in range(COUNT):
        source = for_gpu(programs.program(seed))
        errors = mixed.run(NO_VERDICT + source).messages
        calls = log.take()
        # MXNet calls `cublasGemmEx` only for float16.
        has_half_product = calls.having("Convolution", "float16") or calls.having("cublasGemmEx")
        in_float16 += bool(has_half_product) and END not in errors
        # Eager code may rightly have none: its matmuls may be small, or it may read each result.
        is_one_graph = "net.hybridize(" in source or "mx.sym.var" in source
        if is_one_graph and END not in errors and not has_half_product:
            failures.append(f"seed {seed} ran no product in float16")
        if calls.having("Hgemm"):
            failures.append(f"seed {seed} summed a product in float16")
        if errors:
            expected = stock.run(source).messages
            failures += [f"seed {seed}: {text}" for k, text in errors.items() if k not in expected]
            log.take()
    assert not failures, "\n".join(failures)
    assert in_float16 >= 0.7 * COUNT
