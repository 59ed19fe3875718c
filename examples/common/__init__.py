"""What the example scripts share. Import it before MXNet, whose thread count it sets.

A script puts the `examples` folder on `sys.path`, then:

    common.add_run_flags(parser, save_dir="runs/name")
    args = common.parse_args(parser)
    with common.Run(args) as run:
        net.initialize(ctx=run.devices)
        run.prepare(net).hybridize()
        trainer = run.trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
        loader = run.loader(load_sample, count, batch_size, train=True)
        for epoch in run.epochs(10, net, trainer):
            for x, y in run.batches(loader):
                ...  # forward, amp.scale_loss, backward, trainer.step(len(x))
                run.record(len(x), train_loss=loss)
            run.end_epoch(val_top1=evaluate(net))
"""

from . import threads  # noqa: F401

# isort: split
import gluon_mp  # noqa: F401  (before MXNet, which needs its shim on Python 3.12)

# isort: split
from .files import InputError, load_states, load_weights, read_lines, replacing
from .flags import (
    HelpFormatter,
    add_precision_flags,
    add_run_flags,
    fill_defaults,
    number,
    optimizer_options,
    parse_args,
    path,
)
from .images import IMAGE_SUFFIXES, open_image, read_rgb, to_network_input
from .loader import Loader
from .run import Run
from .schedule import Schedule

__all__ = [
    "IMAGE_SUFFIXES",
    "HelpFormatter",
    "InputError",
    "Loader",
    "Run",
    "Schedule",
    "add_precision_flags",
    "add_run_flags",
    "fill_defaults",
    "load_states",
    "load_weights",
    "number",
    "open_image",
    "optimizer_options",
    "parse_args",
    "path",
    "read_lines",
    "read_rgb",
    "replacing",
    "to_network_input",
]
