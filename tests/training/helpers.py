"""Small models whose right answers can be read off."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import gluon_mp
from gluon_mp import amp

INF, NAN = float("inf"), float("nan")
TWO = [mx.cpu(0), mx.cpu(1)]
DETERMINISTIC = {
    "adadelta": {},
    "adagrad": {},
    "adam": {},
    "adamax": {},
    "adamw": {"wd": 0.1},
    "ccsgd": {"momentum": 0.9},
    "dcasgd": {"momentum": 0.9},
    "ftml": {},
    "ftrl": {},
    "groupadagrad": {},
    "lamb": {},
    "lars": {"momentum": 0.9},
    "lbsgd": {"momentum": 0.9, "batch_scale": 2},
    "nadam": {},
    "nag": {"momentum": 0.9},
    "rmsprop": {"centered": True},
    "sgd": {"momentum": 0.9},
    "signum": {},
}


class Weight(gluon.Block):
    """w = 1, whose gradient is the input."""

    def __init__(self, dtype="float32", ctx=None, shape=(1,), **kwargs):
        super().__init__()
        with self.name_scope():
            self.w = self.params.get("w", shape=shape, init="ones", **kwargs)
        self.initialize(ctx=ctx)
        if dtype == "float64":
            self.cast(dtype)
        elif dtype != "float32":
            gluon_mp.cast(self, dtype)

    def forward(self, x):
        w = self.w.data(x.context)
        if w.dtype == np.float64:
            return w * x.astype(w.dtype)
        return gluon_mp.astype(w, "float32") * x

    def loss(self, *gradients):
        """A loss for each device. None leaves a device out."""
        pairs = zip(gradients, self.w.list_ctx(), strict=True)
        return [self(nd.full(self.w.shape, g, ctx)) for g, ctx in pairs if g is not None]

    @property
    def values(self):
        return [float(gluon_mp.asnumpy(x).flat[0]) for x in self.w.list_data()]


def rounded(value, dtype):
    return float(gluon_mp.asnumpy(gluon_mp.array([value], dtype))[0])


def sgd(*nets, options=None, **kwargs):
    params = [param for net in nets for param in net.collect_params().values()]
    options = {"learning_rate": 0.1, "multi_precision": True, **(options or {})}
    return gluon_mp.Trainer(params, "sgd", options, **kwargs)


def backward(net, trainer, *gradients):
    with autograd.record(), amp.scale_loss(net.loss(*gradients), trainer) as scaled:
        autograd.backward(scaled)


def step(net, trainer, *gradients, **kwargs):
    backward(net, trainer, *gradients)
    return trainer.step(1, **kwargs)


def mlp(dtype="float32", ctx=None, norm=True, width=4):
    """A model with deferred shapes and, on each call, new prefixes."""
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(width, "tanh", use_bias=norm))
    if norm:
        net.add(gluon.nn.BatchNorm())
    net.add(gluon.nn.Dense(2, use_bias=norm))
    mx.random.seed(1)
    net.initialize(mx.init.Xavier(), ctx=ctx)
    if dtype != "float32":
        gluon_mp.cast(net, dtype)
    return net


def batch(number):
    rng = np.random.default_rng(number)
    return rng.normal(size=(8, 3)).astype("float32"), rng.normal(size=(8, 2)).astype("float32")


def fit(net, trainer, batches, scale_loss=True):
    """Trains on the numbered batches, split over the model's devices."""
    contexts = next(iter(net.collect_params().values())).list_ctx()
    for number in batches:
        xs, ys = (gluon.utils.split_and_load(part, contexts) for part in batch(number))
        with autograd.record():
            losses = [(net(x) - y) ** 2 for x, y in zip(xs, ys, strict=True)]
        if scale_loss:
            with amp.scale_loss(losses, trainer) as scaled:
                autograd.backward(scaled)
        else:
            autograd.backward(losses)
        trainer.step(8)


def weights(net, device=0):
    """All of a model's values, exactly, as one float32 vector."""
    arrays = [param.list_data()[device] for param in net.collect_params().values()]
    return np.concatenate([gluon_mp.asnumpy(x).astype("float32").ravel() for x in arrays])
