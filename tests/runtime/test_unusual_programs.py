"""Decorated Blocks, threads, several CPU contexts, and a reset in the middle of a step."""

import ctypes
import gc
import threading

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from gluon_mp import amp
from gluon_mp._mxnet import patches
from gluon_mp._native import program
from gluon_mp._runtime.launch import input_specs
from tests.runtime.helpers import ones
from tests.support import floats, sequence

#: bfloat16 rounds this to 1.
NEARLY_ONE = 1 + 2**-10


def convolution(ctx=None):
    layer = nn.Conv2D(1, 1, in_channels=1, use_bias=False)
    layer.initialize(mx.init.One(), ctx)
    return layer


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("decorated", ["before init", "under an earlier init"])
def test_a_use_np_block_is_mixed_whenever_it_was_decorated(level, decorated):
    if decorated == "under an earlier init":
        amp.init("bfloat16")

    @mx.util.use_np
    class Base(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = convolution()

        def hybrid_forward(self, F, x):
            return self.layer(x)

    @mx.util.use_np
    class Net(Base):
        pass

    @mx.util.use_np
    def result(prepare):
        net = Net()
        prepare(net)
        net.hybridize()
        return net(mx.np.full((1, 1, 2, 2), NEARLY_ONE)).asnumpy()

    amp.reset()
    amp.init("bfloat16", opt_level=level)
    assert (result(amp.prepare) == 1).all()
    amp.reset()
    assert (result(lambda net: net) == NEARLY_ONE).all()


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_reset_before_backward_loses_no_gradient(hybrid):
    amp.init("bfloat16", opt_level="O2")
    net = ones()
    amp.prepare(net)
    net.hybridize(hybrid)
    with autograd.record():
        y = net(net(nd.array([[3.0]])))
    amp.reset()
    y.backward()
    assert floats(net.weight.grad()) == 6
    assert not patches.installed


def test_a_weight_that_threads_first_use_at_once_is_freed_with_its_model(monkeypatch):
    amp.init("bfloat16", guard=False)
    nets, addresses, together = [convolution()], [], threading.Barrier(2, timeout=20)

    def address_of(array, original=input_specs.address_of):
        addresses.append(ctypes.c_void_p(original(array)))
        together.wait()
        return addresses[-1].value

    def serve():
        nets[0](nd.ones((1, 1, 2, 2))).wait_to_read()

    monkeypatch.setattr(input_specs, "address_of", address_of)
    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert program.core().gmp_packed_bytes(addresses[0])
    nets.clear()
    gc.collect()
    assert not program.core().gmp_packed_bytes(addresses[0])


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_sync_batch_norm_over_cpu_contexts_is_refused_in_training(hybrid):
    devices, norm = [mx.cpu(0), mx.cpu(1)], gluon.contrib.nn.SyncBatchNorm(1, num_devices=2)
    norm.initialize(ctx=devices)
    net, x = sequence(convolution(devices), norm, convolution(devices)), nd.ones((2, 1, 2, 2))
    amp.init("bfloat16")
    net.hybridize(hybrid)
    assert floats(net(x)) == pytest.approx(1, abs=0.01)
    with pytest.raises(mx.MXNetError, match="several CPU contexts"), autograd.record():
        net(x)


def test_the_tools_refuse_to_train_a_sync_batch_norm_on_one_of_its_devices():
    norm = gluon.contrib.nn.SyncBatchNorm(1, num_devices=2)
    norm.initialize()
    net, x = sequence(convolution(), norm), nd.ones((2, 1, 2, 2))
    for tool in amp.verify, amp.explain:
        with pytest.raises(ValueError, match="num_devices=1"):
            tool(net, x)
    assert amp.explain(net, x, device="gpu").layers


def test_running_a_model_leaks_no_copy_of_its_symbol(monkeypatch):
    """Stock's `tojson` leaks one unless it keeps the casts."""
    removals, tojson = [], mx.sym.Symbol.tojson

    def watched(symbol, remove_amp_cast=True):
        removals.append(remove_amp_cast)
        return tojson(symbol, remove_amp_cast)

    monkeypatch.setattr(mx.sym.Symbol, "tojson", watched)
    amp.init("bfloat16")
    net, x = convolution(), nd.random.normal(shape=(2, 1, 3, 3))
    for is_hybridized in False, True:
        net.hybridize(is_hybridized)
        net(x).wait_to_read()
    module = mx.mod.Module(net(mx.sym.var("data")), label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.init_params()
    module.predict(x).wait_to_read()
    assert removals and not any(removals)
