"""Every opt level trains with every optimizer."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import gluon_mp
from gluon_mp import amp

NAMES = sorted(set(gluon_mp.optimizer.__all__) - {"create", "MultiPrecisionMixin"})


def train(name):
    """Two steps on values so plain that the gradient is exact in every dtype."""
    net = amp.prepare(gluon.nn.Dense(1, in_units=2, use_bias=False))
    net.initialize(mx.init.Constant(0.5))
    mx.random.seed(0)
    trainer = gluon_mp.Trainer(net.collect_params(), name, {"learning_rate": 0.25})
    for _ in range(2):
        with autograd.record():
            loss = net(nd.array([[0.25, -0.125]]))
            with amp.scale_loss(loss / 2, trainer) as scaled:
                scaled.backward()
        assert trainer.step(0.5)
    return gluon_mp.asnumpy(net.weight.list_data()[0])


@pytest.mark.parametrize("name", NAMES)
def test_every_level_follows_o0(name, dtype):
    results = {}
    for level in "O0", "O1", "O2", "O3":
        amp.init(dtype, opt_level=level)
        results[level] = train(name)
        amp.reset()
    assert [weight.dtype.name for weight in results.values()] == ["float32"] * 2 + [dtype] * 2
    assert (results["O0"] != 0.5).all()
    np.testing.assert_array_equal(results["O1"], results["O0"])
    np.testing.assert_array_equal(results["O2"], results["O0"].astype(results["O2"].dtype))
    # Without a master each of the two steps is rounded, by up to half a unit in the last place.
    unit = {"float16": 2**-10, "bfloat16": 2**-7}[dtype] * max(1, abs(results["O0"]).max())
    np.testing.assert_allclose(results["O3"].astype(np.float32), results["O0"], rtol=0, atol=unit)
