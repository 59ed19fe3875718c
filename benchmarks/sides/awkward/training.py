"""What the programs share: a Block made of a function, and the two kinds of training loop."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

Step = Callable[[], Any]


class Function(gluon.Block):
    """`function(x, *layers)` as an eager Block."""

    def __init__(self, function: Callable[..., Any], *layers: gluon.Block) -> None:
        super().__init__()
        self.function, self.layers = function, layers
        for layer in layers:
            self.register_child(layer)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.layers)


def chain(*layers: gluon.Block) -> gluon.Block:
    net = gluon.nn.Sequential()
    net.add(*layers)
    return net


def training(net: gluon.Block, loss: Callable[[], Any], optimizer: str = "adam") -> Step:
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 1e-5})

    def step() -> None:
        with autograd.record():
            value = loss()
        value.backward()
        trainer.step(1)
        nd.waitall()

    return step


def module_training(symbol: mx.sym.Symbol, data: dict[str, Any], labels: dict[str, Any]) -> Step:
    module = mx.mod.Module(symbol, list(data), list(labels))
    shapes = ([(name, x.shape) for name, x in each.items()] or None for each in (data, labels))
    module.bind(*shapes)
    module.init_params(mx.init.Normal(0.02))
    module.init_optimizer(optimizer="adam", optimizer_params={"learning_rate": 1e-5})
    batch = mx.io.DataBatch(list(data.values()), list(labels.values()))

    def step() -> None:
        module.forward_backward(batch)
        module.update()
        nd.waitall()

    return step
