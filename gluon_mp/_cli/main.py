"""Finds the subcommand, and imports only that one."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

from .. import __version__
from .errors import reported


class _Command(NamedTuple):
    #: In this package. Its `main(argv)` returns on success, and raises `InputError` on a mistake.
    module: str
    summary: str


_COMMANDS = MappingProxyType(
    {
        "info": _Command("info", "print what this machine and installation support"),
    }
)


def _parser() -> argparse.ArgumentParser:
    listing = "".join(f"  {name:<10}{command.summary}\n" for name, command in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "gluon-mp",
        usage="%(prog)s [--version] [COMMAND ...]",
        description=f"Mixed precision for MXNet and Gluon.\n\ncommands:\n{listing}",
        epilog="`gluon-mp COMMAND --help` lists a command's flags. Alone, it is `gluon-mp info`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", nargs="?", default="info", choices=_COMMANDS, help="one of those above"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    command = _COMMANDS[_parser().parse_args(words[:1]).command]
    with reported():
        importlib.import_module(f"{__package__}.{command.module}").main(words[1:])
