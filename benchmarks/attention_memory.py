"""Measures attention's peak memory in training by sequence length: 8 heads of 64, dropout."""

import gluon_mp  # isort: skip  (before MXNet, which needs its shim on Python 3.12)

import subprocess
import sys
from typing import Any

from mxnet import autograd, gluon, nd

from sides.worker import peak_bytes

LENGTHS = (512, 1024, 2048)


class Attention(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        # Without a layer before it, attention would read the model's inputs, and stay float32.
        self.project = gluon.nn.Dense(3 * 64, flatten=False)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        query, key, value = F.split(self.project(x), 3, axis=-1)
        scores = F.batch_dot(F.contrib.div_sqrt_dim(query), key, transpose_b=True)
        return F.batch_dot(F.Dropout(F.softmax(scores), 0.1), value)


def run(net: Attention, length: int) -> None:
    with autograd.record():
        y = net(nd.random.normal(shape=(8, length, 64)))
    y.backward()
    nd.waitall()


def megabytes(length: int, dtype: str) -> float:
    """The peak memory at this length, minus the peak for a very short sequence."""
    if dtype != "float32":
        gluon_mp.amp.init(dtype)
    net = Attention()
    net.initialize()
    net.hybridize()
    run(net, 64)
    idle = peak_bytes()
    run(net, length)
    return (peak_bytes() - idle) / 2**20


def main() -> None:
    if sys.argv[1:]:
        return print(f"{megabytes(int(sys.argv[1]), sys.argv[2]):.0f}")
    print("| Tokens | Stock float32, MiB | bfloat16, MiB |\n|---|---|---|")
    for length in LENGTHS:
        commands = [[sys.executable, __file__, str(length), d] for d in ("float32", "bfloat16")]
        cells = [subprocess.check_output(command, text=True).strip() for command in commands]
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
