"""New shapes, buckets and Python numbers reuse a compiled graph, and give stock's results."""

import gc

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd, sym

from gluon_mp import amp
from gluon_mp._runtime.launch import input_specs, launch
from tests.support import ROUNDING, error, exact, floats, initialize


@pytest.fixture
def compiles(monkeypatch):
    found, compile_ = [], launch._compile
    monkeypatch.setattr(launch, "_compile", lambda *args: found.append(1) or compile_(*args))
    return found


def assert_as_stock(program):
    """`program` yields arrays. It runs on stock, and then in bfloat16."""
    expected = [floats(x) for x in program()]
    amp.init("bfloat16", layout_optimization=True)
    for i, (actual, wanted) in enumerate(zip(map(floats, program()), expected, strict=True)):
        assert error(actual, wanted) < 4 * ROUNDING["bfloat16"], i


class Eager(gluon.Block):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = (gluon.nn.Conv1D(4, 1, in_channels=4) for _ in range(2))

    def forward(self, x, number=1):
        return self.second(self.function(self.first(x), number))


def train(net, cases):
    for x, number in cases:
        with autograd.record():
            y = net(x, number)
        y.backward(exact(y.shape, 1))
        yield from (y, net.first.weight.grad(), net.second.weight.grad())


@pytest.mark.parametrize(
    "function",
    [
        lambda h, n: h * n,
        lambda h, n: n + h,
        lambda h, n: h - n,
        lambda h, n: n - h,
        lambda h, n: h / n,
    ],
)
def test_a_changing_scalar_becomes_an_input(function, compiles):
    x = exact((2, 4, 5))
    net = initialize(Eager(function), x)
    assert_as_stock(lambda: train(net, [(x, 1 + i / 16) for i in range(30)]))
    assert 0 < len(compiles) <= 4  # two constants; then one graph, or two around a stock division


def test_a_changing_scalar_on_a_numpy_array(compiles):
    with mx.util.np_shape(True), mx.util.np_array(True):
        net, x = Eager(lambda h, n: (n - h) * n), mx.np.random.normal(size=(2, 4, 5))
        net.initialize()
        assert_as_stock(lambda: (net(x, 1 + i / 16) for i in range(12)))
    assert 0 < len(compiles) <= 3


@pytest.mark.parametrize("batches", [[3], [3, 3, 3, 2]])
def test_a_reshape_to_explicit_sizes_becomes_relative(batches, compiles):
    def there_and_back(h, _):
        batch, channels, length = h.shape
        rows = h.reshape((batch * channels, length)).tanh()
        return rows.reshape((batch, channels, length))

    inputs = [exact((batches[i % len(batches)], 4, 5 + i), i) for i in range(30)]
    net = initialize(Eager(there_and_back), inputs[0])
    assert_as_stock(lambda: train(net, [(x, 0) for x in inputs]))
    assert 0 < len(compiles) <= 2 + len(set(batches))


def test_another_changing_attribute_stops_being_compiled(compiles):
    x = exact((2, 4, 5))
    net = initialize(Eager(lambda h, n: h.clip(-n, n)), x)
    assert_as_stock(lambda: (net(x, 1 + i / 64) for i in range(60)))
    assert 0 < len(compiles) <= 24 + 2


def network():
    hidden = sym.Convolution(sym.var("data"), kernel=(3,), num_filter=4, name="first").tanh()
    hidden = sym.Convolution(hidden, kernel=(1,), num_filter=3, name="second")
    return sym.LinearRegressionOutput(hidden, sym.var("softmax_label"))


def batch_of(length, key=None):
    x, y = exact((2, 4, length), length), exact((2, 3, length - 2))
    return mx.io.DataBatch(
        [x], [y], 0, None, key, [("data", x.shape)], [("softmax_label", y.shape)]
    )


def started(module, batch):
    module.bind(batch.provide_data, batch.provide_label)
    mx.random.seed(0)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 0.1})
    return module


def buckets():
    names = ["data"], ["softmax_label"]
    module = mx.mod.BucketingModule(lambda key: (network(), *names), default_bucket_key=12)
    return started(module, batch_of(12, 12))


@pytest.mark.parametrize("make", [buckets, lambda: started(mx.mod.Module(network()), batch_of(12))])
def test_a_modules_shapes_share_one_graph_and_see_each_update(make, compiles):
    def program():
        module = make()
        for length in 5, 9, 12, 14, 5, 7, 9:
            module.forward_backward(batch_of(length, length))
            module.update()
            yield module.get_outputs()[0]
            module.forward(batch_of(length + 1, length + 1), is_train=False)
            yield module.get_outputs()[0]
        yield from (x for _, x in sorted(module.get_params()[0].items()))

    assert_as_stock(program)
    assert len(compiles) == 2  # for training and for inference
    gc.collect()
    assert not input_specs.tracked_arrays


def test_a_bucket_frees_its_pass_once_another_has_run():
    amp.init("bfloat16")
    module = buckets()
    module.forward_backward(batch_of(5, 5))
    first = module._curr_module
    first.backward()
    module.forward_backward(batch_of(6, 6))
    with pytest.raises(mx.MXNetError, match="another executor that shares"):
        first.backward()


@pytest.mark.no_size_threshold
def test_only_the_sparse_operators_of_a_module_stay_float32(compiles):
    def program():
        weight = sym.var("wide_weight", stype="row_sparse", shape=(50, 2))
        wide = sym.sparse.dot(sym.var("features", stype="csr"), weight)
        deep = sym.Embedding(sym.var("ids"), input_dim=20, output_dim=8, sparse_grad=True, name="e")
        deep = sym.FullyConnected(deep, num_hidden=16, name="hidden").tanh()
        scores = wide + sym.FullyConnected(deep, num_hidden=2, name="last")
        module = mx.mod.Module(sym.SoftmaxOutput(scores, name="softmax"), ["features", "ids"])
        module.bind([("features", (6, 50)), ("ids", (6, 3))], [("softmax_label", (6,))])
        mx.random.seed(0)
        module.init_params(mx.init.Normal(0.3))
        module.init_optimizer(optimizer_params={"learning_rate": 0.5})
        rng = np.random.default_rng(0)
        for _ in range(4):
            features = nd.array(rng.random((6, 50)) < 0.1).tostype("csr")
            ids, labels = nd.array(rng.integers(20, size=(6, 3))), nd.array(rng.integers(2, size=6))
            module.forward_backward(mx.io.DataBatch([features, ids], [labels]))
            yield module.get_outputs()[0]
            yield from (gradient for (gradient,) in module._exec_group.grad_arrays)
            assert module._exec_group.execs[0].grad_dict["e_weight"].stype == "row_sparse"
            module.update()
        yield from (x for _, x in sorted(module.get_params()[0].items()))

    assert_as_stock(program)
    assert "FullyConnected" in launch.tally[""] and len(compiles) == 1


@pytest.mark.parametrize("length", [5, 20])
@pytest.mark.parametrize("then", ["monitor", "reset", "reshape", "debug_str"])
def test_a_reshaped_executor_is_stocks_in_all_that_it_shows(length, then):
    def program():
        first = network().simple_bind(mx.cpu(), data=(2, 4, 12))
        for seed, x in enumerate(first.arg_arrays):
            x[:] = exact(x.shape, seed, 0.5)
        shapes = {"data": (2, 4, length), "softmax_label": (2, 3, length - 2)}
        with pytest.raises(mx.MXNetError, match="unspecifie"):
            first.reshape(data=(2, 4, 5))
        with pytest.raises(mx.MXNetError, match="larger than original"):
            first.reshape(data=(2, 4, 20), softmax_label=(2, 3, 18))
        second = first.reshape(allow_up_sizing=True, **shapes)
        inputs = {name: exact(shape, 7) for name, shape in shapes.items()}
        (held,) = second.forward(True, **inputs)
        second.backward()
        yield from (held, first.arg_dict["data"], *second.grad_arrays[:-1])
        if then == "monitor":
            second.set_monitor_callback(lambda name, array: None)
        elif then == "reset":
            amp.reset()
        elif then == "reshape":
            second = second.reshape(**shapes)
            (held,) = second.outputs
        else:
            assert "Convolution" in second.debug_str()
        first.arg_dict["second_bias"][:] = 3
        second.forward(True)
        second.backward()
        yield from (held, *second.grad_arrays[:-1])

    assert_as_stock(program)
