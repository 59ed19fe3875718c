"""Stock runs an executor that is too small to gain, unless stock would get it wrong."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd, sym

from gluon_mp import amp
from gluon_mp._runtime.launch import floor
from gluon_mp._runtime.launch.launch import tally
from tests.support import error, floats

pytestmark = pytest.mark.real_sizes
WIDTH = 256


@pytest.fixture(autouse=True)
def without_the_cost_model(monkeypatch):
    """Whether it leaves a large executor's one matmul in float32 depends on the CPU and threads."""
    monkeypatch.setattr(floor, "LEAST_CYCLES", float("inf"))


def bound(rows, grad_req="write", **options):
    symbol = sym.FullyConnected(sym.var("data"), num_hidden=WIDTH, name="fc")
    executor = symbol.simple_bind(mx.cpu(), grad_req, data=(rows, WIDTH), **options)
    for array in executor.arg_arrays:
        array[:] = np.random.normal(size=array.shape)
    return executor


def error_of(executor):
    x, weight, bias = map(floats, executor.arg_arrays)
    return error(floats(executor.forward()[0]), x @ weight.T + bias)


def test_only_a_large_executor_rounds():
    amp.init("bfloat16")
    large = bound(512)
    small = large.reshape(data=(511, WIDTH))
    assert error_of(small) < 1e-5 and tally["its executor is too small to gain"]
    assert 1e-4 < error_of(large) < 0.02
    larger = small.reshape(allow_up_sizing=True, data=(600, WIDTH))
    larger.arg_dict["data"][:] = np.random.normal(size=(600, WIDTH))
    assert 1e-4 < error_of(larger) < 0.02


@pytest.mark.parametrize(
    "options",
    [{"target_dtype": "float16"}, {"target_dtype": "bfloat16", "target_precision_ops": ["relu"]}],
)
def test_a_user_who_asks_for_rounding_gets_it_at_any_size(options):
    amp.init(**options)
    assert 1e-5 < error_of(bound(4)) < 0.02


@pytest.mark.parametrize("rows", [1, 64])
def test_a_small_predictor_sees_its_new_weights(rows):
    amp.init("bfloat16")
    executor = bound(rows, "null")
    assert error_of(executor) < 1e-5
    for name in "fc_weight", "fc_bias":
        executor.arg_dict[name][:] = np.random.normal(0, 9, executor.arg_dict[name].shape)
        assert error_of(executor) < 0.02


def test_a_small_executor_trains_a_bias_beside_a_frozen_weight():
    amp.init("bfloat16")
    executor = bound(4, {"fc_bias": "write"})
    executor.forward(is_train=True)
    executor.backward(nd.ones((4, WIDTH)))
    assert (floats(executor.grad_dict["fc_bias"]) == 4).all()


def test_a_bucket_binds_in_stock_only_when_stock_runs_it():
    amp.init("bfloat16")
    bucket = bound(512, shared_exec=bound(600))
    assert "FullyConnected" in bucket.debug_str()
    assert 1e-4 < error_of(bucket) < 0.02 and "handle" not in vars(bucket)
    amp.reset()
    assert error_of(bucket) < 1e-5


def test_equal_reshapes_have_their_own_outputs_and_see_new_values():
    amp.init("bfloat16")
    original = bound(700)
    first, second = (original.reshape(data=(600, WIDTH)) for _ in range(2))
    before = floats(first.forward()[0])
    for array in original.arg_arrays:
        array[:] = np.random.normal(size=array.shape)
    assert 1e-4 < error_of(second) < 0.02 and (floats(first.outputs[0]) == before).all()


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_only_a_module_of_dense_weights_gets_the_fused_step(stype):
    amp.init("bfloat16")
    weight = sym.var("weight", shape=(4, 2), stype=stype)
    loss = sym.make_loss(sym.dot(sym.var("data", stype="csr"), weight))
    module = mx.mod.Module(loss, label_names=None)
    module.bind([("data", (3, 4))])
    module.init_params()
    module.init_optimizer()
    assert (type(module._updater) is mx.optimizer.Updater) == (stype == "row_sparse")
