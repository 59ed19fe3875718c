import os
import subprocess
import sys

SCRIPT = """
import hashlib, sys
import gluon_mp, mxnet as mx
from mxnet.gluon import nn
gluon_mp.amp.init("bfloat16", layout_optimization=True)
if sys.argv[1:]:
    gluon_mp._native.loader.loaded().gmp_start_rehearsal(int(sys.argv[1]))
mx.random.seed(0)
net = nn.HybridSequential()
net.add(nn.Conv2D(4, 3, padding=1), nn.InstanceNorm())
net.add(nn.Conv2D(32, 5, 2), nn.BatchNorm(), nn.Activation("relu"))
net.add(nn.Conv2D(32, 3), nn.MaxPool2D())
net.add(nn.Conv2D(32, 3, groups=32), nn.PReLU(), nn.Dropout(0.1), nn.Dense(512), nn.LayerNorm())
net.initialize()
net.hybridize()
trainer = gluon_mp.Trainer(net.collect_params(), "lamb")
for _ in range(3):
    with mx.autograd.record():
        y = net(mx.nd.random.normal(shape=(64, 3, 40, 40)))
    y.backward(mx.nd.random.normal(shape=y.shape))
    trainer.step(64)
values = b"".join(p.data().asnumpy().tobytes() for p in net.collect_params().values())
print(hashlib.sha256(values).hexdigest())
"""


def digest(*arguments, **variables):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], env=env, timeout=300)


def test_a_thread_count_gives_the_same_bits_in_every_run():
    # Three threads on any machine: more than there are cores makes the schedule vary most.
    assert digest(OMP_NUM_THREADS="3") == digest(OMP_NUM_THREADS="3")


def test_a_rehearsal_and_a_short_team_compute_what_the_full_team_would(monkeypatch):
    # A rehearsal runs the tasks of 16 threads in order. With the limit, 11 workers never come.
    monkeypatch.setenv("GLUON_MP_ENGINE", "widening")
    short_team = digest(OMP_NUM_THREADS="16", OMP_THREAD_LIMIT="5", OMP_WAIT_POLICY="passive")
    assert digest("16", OMP_NUM_THREADS="1") == short_team
