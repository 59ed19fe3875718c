"""Does at random what users do to a model and to its stock twin, and compares the two."""

import io
import tempfile
import warnings
from contextlib import contextmanager

import mxnet as mx
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from mxnet import autograd, gluon
from mxnet.gluon import nn

import gluon_mp
from gluon_mp import amp
from tests.support import Model, exact, floats

SHAPE = (4, 3, 4, 4)
NAMES = sorted(set(gluon_mp.optimizer.__all__) - {"create", "MultiPrecisionMixin"})
# SGLD draws noise, GroupAdaGrad takes matrices alone, and stock has no AdamW.
OPTIMIZERS = [name for name in NAMES if name not in ("SGLD", "GroupAdaGrad", "AdamW")]
seeds, which = st.integers(0, 50), st.integers(0, 6)


def build():
    """Smooth, so that float32 is a close reference; with a layer that is used twice."""

    def forward(F, x, conv, norm, first, shared):
        h = F.tanh(first(F.tanh(norm(conv(x)))))
        return shared(F.tanh(shared(h))) + h

    conv, norm = nn.Conv2D(4, 3, use_bias=False, in_channels=3), nn.BatchNorm(in_channels=4)
    net = Model(forward, conv, norm, nn.Dense(8, in_units=16), nn.Dense(8, in_units=8))
    net.initialize()
    for seed, param in enumerate(weights_of(net)):
        param.set_data(exact(param.shape, seed, 0.25) + param.name.endswith("gamma"))
    return net


def weights_of(net):
    return [p for name, p in net.collect_params().items() if "running" not in name]


def assert_near(actual, expected, share=0.05):
    actual, expected = floats(actual), floats(expected)
    assert np.linalg.norm(actual - expected) <= share * np.linalg.norm(expected) + 1e-3


class Twins(RuleBasedStateMachine):
    @initialize(
        dtype=st.sampled_from(["bfloat16", "float16"]),
        level=st.sampled_from(["O1", "O2"]),
        optimizer=st.sampled_from(OPTIMIZERS),
    )
    def start(self, dtype, level, optimizer):
        warnings.simplefilter("ignore")
        self.settings = {"target_dtype": dtype, "opt_level": level, "loss_scale": 1}
        self.stock, self.ours = self.nets = build(), build()
        amp.init(**self.settings, layout_optimization=True)
        amp.prepare(self.ours)
        self.optimizer, self.trainers = optimizer, None

    def teardown(self):
        amp.reset()

    @contextmanager
    def side(self, net):
        """The twin's float32 graph runs on stock's operators."""
        with amp.autocast(net is self.ours):
            yield

    def each(self, index):
        return [weights_of(net)[index] for net in self.nets]

    @rule(seed=seeds, in_bulk=st.booleans())
    def call(self, seed, in_bulk):
        outputs = []
        for net in self.nets:
            with self.side(net), mx.engine.bulk(20 * in_bulk):
                outputs.append(net(exact(SHAPE, seed)))
        assert_near(outputs[1], outputs[0])

    @rule(seed=seeds, passes=st.integers(1, 2), retains=st.booleans())
    def record_and_backward(self, seed, passes, retains):
        inputs = [exact(SHAPE, seed) for _ in self.nets]
        for net, x in zip(self.nets, inputs, strict=True):
            x.attach_grad()
            with self.side(net), autograd.record():
                outputs = [net(x * (1 + i)) for i in range(passes)]
            heads = [exact(y.shape, seed + 1 + i) for i, y in enumerate(outputs)]
            autograd.backward(outputs, heads, retain_graph=retains)
        assert_near(inputs[1].grad, inputs[0].grad, 0.1)
        for theirs, ours in zip(self.stock.layers[2:], self.ours.layers[2:], strict=True):
            # Stock's oneDNN kernel leaves a bias's gradient unwritten if the weight has none.
            if theirs.weight.data().grad is None and theirs.bias.data().grad is not None:
                theirs.bias.data().grad[:] = floats(ours.bias.data().grad)
        for theirs, ours in zip(*map(weights_of, self.nets), strict=True):
            assert (ours.data().grad is None) == (theirs.data().grad is None)
            if theirs.data().grad is not None:
                assert_near(ours.data().grad, theirs.data().grad, 0.1)

    @rule(index=which, request=st.sampled_from(["write", "add", "null"]))
    def request_gradient(self, index, request):
        for param in self.each(index):
            param.grad_req = request

    @rule(index=which, request=st.sampled_from(["write", "add"]))
    def attach_grad(self, index, request):
        for param in self.each(index):
            param.data().attach_grad(request)

    @rule()
    def zero_grad(self):
        for net in self.nets:
            net.collect_params().zero_grad()

    @rule(index=which, seed=seeds)
    def set_data(self, index, seed):
        for param in self.each(index):
            param.set_data(exact(param.shape, seed, 0.25) + param.name.endswith("gamma"))

    @rule(index=which, seed=seeds, in_bulk=st.booleans())
    def edit_in_place(self, index, seed, in_bulk):
        with mx.engine.bulk(20 * in_bulk):
            for param in self.each(index):
                param.data()[1] = exact(param.shape, seed, 0.5)[1]
            self.call(seed, in_bulk)

    @rule(seed=seeds)
    def share(self, seed):
        """Another Block takes a layer's parameters, and is trained by itself."""
        gradients = []
        for net in self.nets:
            layer, x = nn.Dense(8, in_units=8, params=net.layers[3].params), exact((2, 8), seed)
            x.attach_grad()
            with self.side(net), autograd.record():
                y = layer(x)
            y.backward()
            gradients.append(x.grad)
        assert_near(gradients[1], gradients[0])

    @rule(active=st.booleans(), alloc=st.booleans(), shape=st.booleans(), whole=st.booleans())
    def hybridize(self, active, alloc, shape, whole):
        # The twin stays eager: under static_shape, stock itself loses a gradient that is replaced.
        self.ours.hybridize(False)
        for block in [self.ours] if whole else self.ours.layers:
            block.hybridize(active, static_alloc=alloc or shape, static_shape=shape)

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.ours.save_parameters(f"{folder}/net.params")
            for net in self.nets:
                net.load_parameters(f"{folder}/net.params")

    @rule()
    def explain(self):
        print(amp.explain(self.ours, exact(SHAPE)), file=io.StringIO())

    @rule()
    def reset(self):
        amp.reset()
        amp.init(**self.settings)

    @rule(seed=seeds)
    def step(self, seed):
        """Both take the same gradients, so that their weights can be held to a rounding."""
        if self.trainers is None:
            kinds = gluon.Trainer, gluon_mp.Trainer
            self.trainers = [
                kind(weights_of(net), self.optimizer.lower(), {"learning_rate": 2.0**-5})
                for kind, net in zip(kinds, self.nets, strict=True)
            ]
        self.record_and_backward(seed, 1, False)
        pairs = list(zip(*map(weights_of, self.nets), strict=True))
        for theirs, ours in pairs:
            if theirs.grad_req != "null":
                ours.grad()[:] = theirs.grad()[:] = exact(theirs.shape, seed)
        for trainer in self.trainers:
            trainer.step(1, ignore_stale_grad=True)
        for theirs, ours in pairs:
            assert_near(ours.data(), theirs.data(), 2.0**-7)
            theirs.set_data(gluon_mp.astype(ours.data(), "float32"))


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=25, stateful_step_count=20)
