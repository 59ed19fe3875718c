"""Layers whose results can be read off, and the ways of writing to a weight."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn


def ones(units=1, inputs=1, **options):
    layer = nn.Dense(units, in_units=inputs, use_bias=False, **options)
    layer.initialize(mx.init.One())
    return layer


def backward(net, value=3.0):
    with autograd.record():
        y = net(nd.array([[value]]))
    y.backward()


def write_by_slice(param):
    param.data()[:] = 0


def write_by_numpy(param):
    param.data()[:] = np.zeros(param.shape, "float32")


def write_by_view(param):
    view = param.data().reshape(-1)
    view *= 0


def write_by_set_data(param):
    param.set_data(nd.zeros(param.shape))


WRITES = pytest.mark.parametrize(
    "write", [write_by_slice, write_by_numpy, write_by_view, write_by_set_data]
)
