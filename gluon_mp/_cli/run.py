"""`gluon-mp run` runs any MXNet program in mixed precision, unchanged.

It replaces itself with `python` (by `execve`), with a `sitecustomize` module on the path that turns
AMP on when the program imports MXNet. So the arguments, streams, signals and exit status are
Python's own, and worker processes inherit the settings.
"""

import argparse
import importlib.machinery
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, name_of
from .._native import machine
from .._policy.levels import make_policy
from ..optimizer._storage import parse_storage
from . import flags
from .errors import InputError
from .threads import become_python

_STARTUP = Path(__file__).with_name("startup")
_NEED_16_BITS = ("opt_level", "master", "state_dtype", "target_precision_ops", "explain", "verify")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `gluon-mp run --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "gluon-mp run",
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]",
        description="Runs an MXNet program in mixed precision, as `python` would run it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--target-dtype",
        metavar="DTYPE",
        help="bfloat16 or float16, by default the device's; float32 only makes MXNet importable",
    )
    add("--opt-level", metavar="LEVEL", default="O1", help="O0 to O3; O1 by default")
    add("--no-auto-layout", action="store_true", help="leave the layout pass out")
    flags.add_precision_flags(parser)
    flags.add_names_flag(parser, "--keep-fp32", "Blocks to keep in float32, such as dense0")
    add("--explain", action="store_true", help="print each model's layers, dtypes and times")
    add("--verify", action="store_true", help="compare each model with float32 on its first batch")
    add("--master", metavar="FORM", default=FLOAT32, help="float32, split, compact or stochastic")
    add("--state-dtype", metavar="DTYPE", default=FLOAT32, help="float32, bfloat16 or int8")
    add(
        "--threads",
        type=int,
        metavar="N",
        help="by default OMP_NUM_THREADS, or else its share of cores",
    )
    add("-m", nargs=argparse.REMAINDER, dest="module", help="a module, and its arguments")
    add("-c", nargs=argparse.REMAINDER, dest="code", help="Python code, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    return parser


def _command(options: argparse.Namespace) -> list[str]:
    """Checks that the script or module exists, and returns the arguments to pass to `python`."""
    if options.code is not None:
        if not options.code:
            raise InputError("-c needs the code to run")
        return ["-c", *options.code, *options.script]
    if options.module is not None:
        words = [*options.module, *options.script]
        if not words:
            raise InputError("-m needs the name of a module")
        package, path = words[0].partition(".")[0], [os.getcwd(), *sys.path]
        finders = (finder.find_spec(package, None) for finder in sys.meta_path)
        if not (importlib.machinery.PathFinder.find_spec(package, path) or any(finders)):
            raise InputError(f"there is no module named {package}")
        return ["-m", *words]
    words = options.script[options.script[:1] == ["--"] :]
    if not words:
        raise InputError("give a script, or -m and a module: `gluon-mp run train.py --its-flags`")
    return words if words[0] == "-" else ["--", _script(words[0]), *words[1:]]


def _script(name: str) -> str:
    """A script's path. A command on the PATH, such as `gunicorn`, counts if it is a script."""
    if os.path.exists(name):
        return name
    if re.fullmatch(r"python[\d.]*", name):
        raise InputError(f"`gluon-mp run` takes the place of `{name}`, so leave that word out")
    if not (path := shutil.which(name)):
        raise InputError(f"there is no script {name}")
    with open(path, "rb") as file:
        start = file.read(256)  # for a long path, pip names Python on the second line
    if not (start.startswith(b"#!") and b"python" in start):
        raise InputError(f"{path} is not a Python script; give the script that it starts")
    return path


def _init_arguments(options: argparse.Namespace) -> dict[str, Any] | None:
    """The arguments for `amp.init`, or None for float32."""
    has_gpu = machine.gpu_count() > 0
    dtype = name_of(options.target_dtype or (FLOAT16 if has_gpu else BFLOAT16))
    if dtype == FLOAT32:
        for flag in _NEED_16_BITS:
            if getattr(options, flag) != _parser().get_default(flag):
                raise InputError(
                    f"--{flag.replace('_', '-')} has no effect with --target-dtype float32, which "
                    "leaves the program as it is; leave out one of the two"
                )
        return None
    if dtype not in HALVES:
        raise InputError(f"--target-dtype must be bfloat16, float16 or float32, not {dtype}")
    if has_gpu and dtype == BFLOAT16:
        raise InputError(
            "MXNet 1.9.1 has no bfloat16 on a GPU; use float16, or hide the GPUs with "
            "CUDA_VISIBLE_DEVICES="
        )
    return {
        "target_dtype": dtype,
        "opt_level": make_policy(dtype, options.opt_level).level,
        "layout_optimization": not options.no_auto_layout,
        **flags.init_arguments(options),
    }


def main(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    try:
        init = _init_arguments(options)
        storage = parse_storage(options.master, options.state_dtype)
    except ValueError as error:
        raise InputError(str(error)) from error
    if options.threads is not None and options.threads < 1:
        raise InputError(f"--threads must be at least 1, not {options.threads}")
    settings = {"init": init, "storage": vars(storage), "pid": os.getpid(), "prefix": sys.prefix}
    settings |= {name: getattr(options, name) for name in ("keep_fp32", "explain", "verify")}
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    variables = {"GLUON_MP_RUN": json.dumps(settings), "PYTHONPATH": path}
    become_python(_command(options), options.threads, variables)
