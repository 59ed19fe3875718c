"""What the training scripts share: flags, images, batches and the run itself.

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

from ..errors import InputError, reported
from .batches import Loader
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
from .holdout import add_holdout_flags, held_out
from .images import IMAGE_SUFFIXES, ImageFinder, open_image, read_rgb, to_network_input
from .schedule import Schedule
from .training_run import Run
from .user_files import load_states, load_weights, read_lines, replacing

__all__ = [
    "IMAGE_SUFFIXES",
    "HelpFormatter",
    "ImageFinder",
    "InputError",
    "Loader",
    "Run",
    "Schedule",
    "add_holdout_flags",
    "add_precision_flags",
    "add_run_flags",
    "fill_defaults",
    "held_out",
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
    "reported",
    "to_network_input",
]
