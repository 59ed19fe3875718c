"""Our quicker forms of MXNet's properties and checks answer as stock's do."""

import mxnet as mx
import numpy
import pytest
from mxnet import nd, np, npx
from mxnet.gluon import nn

from gluon_mp import amp


def test_arrays_describe_themselves_as_in_stock():
    devices = mx.cpu(), mx.cpu(3), mx.Context("cpu_shared")
    dtypes = "float32", "float64", "float16", "uint8", "int32", "int64"
    arrays = [nd.zeros((2, 3), device, dtype) for device in devices for dtype in dtypes]
    arrays += [x.as_np_ndarray() for x in arrays] + [arrays[0][1], nd.zeros((1,) * 6)]
    arrays += [nd.sparse.zeros(stype, (2, 3), mx.cpu(1)) for stype in ("csr", "row_sparse")]

    def described():
        return [(x.ctx, x.context, x.dtype, type(x.dtype), x.shape) for x in arrays]

    expected = described()
    amp.init("bfloat16")
    assert described() == expected


def test_an_array_of_the_other_api_is_still_refused():
    amp.init("bfloat16")
    legacy, modern = nd.ones(2), np.ones(2)
    for call in (
        lambda: nd.relu(modern),
        lambda: nd.relu(legacy, out=modern),
        lambda: nd.relu(legacy, out=[modern]),
        lambda: npx.relu(legacy),
        lambda: npx.relu(modern, out=legacy),
    ):
        with pytest.raises(TypeError, match="registered in backend"):
            call()
    npx.set_np()
    for result in legacy, [modern, legacy]:
        with pytest.raises(TypeError, match="Block's output"):
            nn.Lambda(lambda x, result=result: result)(modern)


def test_a_hybridized_block_still_refuses_two_devices():
    class Add(nn.HybridBlock):
        def hybrid_forward(self, F, a, b):
            return a + b

    amp.init("bfloat16")
    block = Add()
    block.hybridize()
    with pytest.raises(ValueError, match="multiple contexts"):
        block(nd.ones(2), nd.ones(2, mx.cpu(1)))


def test_numpy_values_are_assigned_as_in_stock():
    values = numpy.arange(6.0).reshape(2, 3)

    def assigned():
        for key, value in (
            (slice(None), values),
            (slice(None), values[0]),
            (slice(None, None, -1), values),
        ):
            x = nd.zeros((2, 3), dtype="int32")
            x[key] = value
            yield x.asnumpy().tolist()
        yield nd.array(values.T).asnumpy().tolist()

    expected = list(assigned())
    amp.init("bfloat16")
    assert list(assigned()) == expected
