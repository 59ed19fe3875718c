"""What a command or a training script needs besides mixed precision. See docs/api.md.

from gluon_mp import commands

commands.use_threads()
with commands.reported(OSError):
    outputs = commands.Outputs(Path("results"), "my-script")
    outputs.check(["scores.csv"])  # refuses a file of the user's, before any work
    with outputs.writing("scores.csv") as scratch:
        scratch.write_text("...")
"""

from ._cli.errors import InputError, last_line, reported
from ._cli.outputs import MANIFEST, Outputs, add_overwrite_flag, write_params
from ._cli.plugins import Command, ExportSource
from ._cli.threads import use_threads
from ._native.cores import share_of_cores

__all__ = [
    "MANIFEST",
    "Command",
    "ExportSource",
    "InputError",
    "Outputs",
    "add_overwrite_flag",
    "last_line",
    "reported",
    "share_of_cores",
    "use_threads",
    "write_params",
]
