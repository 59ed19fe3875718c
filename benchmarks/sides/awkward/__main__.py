"""One side's process for `awkward.py`: `python -m sides.awkward PROGRAM stock|ours`."""

import sys

from gluon_mp import amp
from sides import worker
from sides.awkward import STEPS

idle = worker.peak_bytes()
if sys.argv[2] == "ours":
    amp.init("bfloat16", layout_optimization=True)
worker.serve(STEPS[sys.argv[1]](), idle=idle)
