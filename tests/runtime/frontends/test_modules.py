"""Module, BucketingModule and bare executors, against the same programs on stock."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd, sym

from gluon_mp import amp
from gluon_mp._native import loader, program
from tests.support import assert_close, error, exact, floats

SHAPE = (6, 3, 6, 6)


def classifier():
    x = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=8, no_bias=True, name="conv")
    x = sym.tanh(sym.BatchNorm(x, fix_gamma=False, name="norm"))
    return sym.SoftmaxOutput(sym.FullyConnected(x, num_hidden=4, name="fc"), name="softmax")


def batch(seed=0, rows=SHAPE[0]):
    return mx.io.DataBatch([exact((rows, *SHAPE[1:]), seed)], [nd.arange(rows) % 4])


def module_of(symbol=None, contexts=None, **options):
    mx.random.seed(0)
    module = mx.mod.Module(classifier() if symbol is None else symbol, context=contexts or mx.cpu())
    module.bind([("data", SHAPE)], [("softmax_label", SHAPE[:1])], **options)
    module.init_params(mx.init.Xavier())
    return module


def trained(optimizer="sgd", **options):
    module = module_of(inputs_need_grad=True, **options)
    module.init_optimizer(optimizer=optimizer, optimizer_params={"learning_rate": 0.01})
    start = {name: x.asnumpy() for name, x in module.get_params()[0].items()}
    for seed, rows in enumerate((6, 6, 4)):
        module.forward_backward(batch(seed, rows))
        module.update()
    nd.waitall()  # stock's backward pass moves the statistics without telling the engine
    arguments, statistics = module.get_params()
    found = {name: x.asnumpy() - start[name] for name, x in arguments.items()}
    found |= {name: x.asnumpy() for name, x in statistics.items()}
    found["input"], found["output"] = map(floats, module.get_input_grads() + module.get_outputs())
    module.forward(batch(9), is_train=False)
    return module, found | {"prediction": floats(module.get_outputs()[0])}


@pytest.mark.parametrize("contexts", [None, [mx.cpu(0), mx.cpu(1)]], ids=["one", "two"])
@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_module_trains_in_mixed_precision(contexts, grad_req, lowering):
    expected = trained(contexts=contexts, grad_req=grad_req)[1]
    amp.init("bfloat16", layout_optimization=True)
    actual = trained(contexts=contexts, grad_req=grad_req)[1]
    assert_close(actual, expected, "bfloat16", roundings=6)
    assert error(actual["conv_weight"], expected["conv_weight"]) > 1e-4


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
def test_it_runs_on_the_core_with_the_fused_step(monkeypatch):
    amp.init("bfloat16", layout_optimization=True)
    monkeypatch.setattr(mx.optimizer.Adam, "update", None)
    with program.timed_layers() as timings:
        trained("adam")
    assert {"conv", "norm", "fc"} <= timings.keys()


def test_its_files_are_stocks(tmp_path):
    amp.init("bfloat16")
    module, found = trained("adam")
    module.save_checkpoint(str(tmp_path / "net"), 1, save_optimizer_states=True)
    assert all(b"gluon_mp" not in path.read_bytes() for path in tmp_path.iterdir())
    module.load_optimizer_states(str(tmp_path / "net-0001.states"))
    module.forward_backward(batch())
    module.update()
    amp.reset()
    states = pickle.loads((tmp_path / "net-0001.states").read_bytes())
    assert {type(state) for state in states.values()} == {tuple}
    loaded = mx.mod.Module.load(str(tmp_path / "net"), 1, load_optimizer_states=True)
    loaded.bind([("data", SHAPE)], [("softmax_label", SHAPE[:1])])
    loaded.init_optimizer(optimizer="adam")
    loaded.forward(batch(9), is_train=False)
    assert error(floats(loaded.get_outputs()[0]), found["prediction"]) < 0.02
    loaded.forward_backward(batch())
    loaded.update()


def test_set_params_reaches_the_next_prediction(dtype):
    amp.init(dtype)
    module = module_of(for_training=False)
    module.forward(batch())
    arguments, statistics = module.get_params()
    module.set_params({**arguments, "fc_weight": arguments["fc_weight"] * 0}, statistics)
    module.forward(batch())
    assert (floats(module.get_outputs()[0]) == 0.25).all()


def test_a_monitor_sees_stocks_layers():
    def seen():
        module, monitor = module_of(), mx.monitor.Monitor(1)
        module.install_monitor(monitor)
        monitor.tic()
        module.forward_backward(batch())
        return [(name, value) for _, name, value in monitor.toc() if name.endswith("_output")]

    with mx.name.NameManager():
        expected = seen()
    amp.init("bfloat16")
    with pytest.warns(UserWarning, match="monitor"), mx.name.NameManager():
        assert seen() == expected != []


def test_float16_training_follows_float32():
    expected = trained()[1]
    amp.init("float16")
    assert_close(trained()[1], expected, "float16")


@pytest.mark.no_size_threshold
def test_buckets_share_their_weights():
    def run():
        def generate(length):
            cell = mx.rnn.LSTMCell(8, prefix="cell_")
            words = sym.Embedding(sym.var("data"), input_dim=10, output_dim=8, name="words")
            outputs = cell.unroll(length, words, merge_outputs=True)[0].reshape((-1, 8))
            scores = sym.FullyConnected(outputs, num_hidden=10, name="fc")
            labels = sym.var("softmax_label").reshape((-1,))
            return sym.SoftmaxOutput(scores, labels, name="softmax"), ["data"], ["softmax_label"]

        mx.random.seed(0)
        module = mx.mod.BucketingModule(generate, default_bucket_key=5)
        module.bind([("data", (4, 5))], [("softmax_label", (4, 5))])
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params={"learning_rate": 0.5})
        for length in (5, 3, 5, 2, 3):
            words = nd.arange(4 * length).reshape((4, length)) % 10
            shapes = [("data", words.shape)], [("softmax_label", words.shape)]
            module.forward_backward(mx.io.DataBatch([words], [9 - words], 0, None, length, *shapes))
            module.update()
        return {name: x.asnumpy() for name, x in module.get_params()[0].items()}

    expected = run()
    amp.init("bfloat16")
    actual = run()
    assert_close(actual, expected, "bfloat16", roundings=4)
    assert error(actual["fc_bias"], expected["fc_bias"]) > 1e-5


@pytest.mark.parametrize("is_train", [True, False])
def test_an_executor_takes_head_gradients_more_than_once(is_train, lowering):
    def run():
        hidden = sym.tanh(sym.FullyConnected(sym.var("x"), num_hidden=5, name="a"))
        group = sym.Group([sym.FullyConnected(hidden, num_hidden=2, name="b"), hidden])
        executor = group.simple_bind(mx.cpu(), x=(3, 4), grad_req={"x": "write", "a_weight": "add"})
        for seed, array in enumerate(executor.arg_arrays):
            array[:] = exact(array.shape, seed, 0.5)
        outputs = executor.outputs
        executor.forward(is_train, x=exact((3, 4), 9).asnumpy())
        for seed in range(2):
            executor.backward([exact(y.shape, seed) for y in outputs], is_train)
            if not is_train:  # stock's second pass reads memory that its first has reused
                break
        arrays = [*outputs, executor.grad_dict["x"], executor.grad_dict["a_weight"]]
        return dict(enumerate(map(floats, arrays)))

    expected = run()
    amp.init("bfloat16")
    assert_close(run(), expected, "bfloat16", roundings=3)


@pytest.mark.skipif(bool(loader.absence()), reason="no native core")
@pytest.mark.filterwarnings("ignore:gluon_mp")
def test_a_converted_model_runs_on_the_core_without_init():
    module = module_of(for_training=False)
    module.forward(batch())
    symbol, arguments, statistics = amp.convert_model(
        module.symbol, *module.get_params(), "bfloat16"
    )
    converted = module_of(symbol, for_training=False)
    converted.set_params(arguments, statistics)
    with program.timed_layers() as timings:
        converted.forward(batch())
    assert "conv" in timings
    assert error(floats(converted.get_outputs()[0]), floats(module.get_outputs()[0])) < 0.01


def test_stocks_names_for_the_lists_and_the_functions():
    from gluon_mp.amp import amp as inner
    from gluon_mp.amp.lists import symbol_bf16, symbol_fp16

    assert inner.init is amp.init and amp.lists.symbol_fp16 is symbol_fp16
    assert "Convolution" in set(symbol_fp16.FP16_FUNCS) & set(symbol_bf16.BF16_FUNCS)
    layer = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
    layer.initialize(mx.init.Constant(1 / 3))
    symbol_bf16.FP32_FUNCS.append("FullyConnected")
    try:
        amp.init("bfloat16")
    finally:
        symbol_bf16.FP32_FUNCS.pop()
    assert layer(nd.ones((1, 1))).asscalar() == np.float32(1 / 3)


def test_convert_symbol_reads_its_inputs_as_stock_does():
    symbol = sym.FullyConnected(sym.var("data", __dtype__="-1"), num_hidden=2, name="a")
    symbol = sym.FullyConnected(symbol, num_hidden=2, name="b")
    options = {"cast_optional_params": True, "portable": False}
    for names, expected in ((None, False), ([], True)):
        attrs = amp.convert_symbol(symbol, data_names=names, **options).attr_dict()
        assert (attrs["data"]["__dtype__"] == "2") == expected
