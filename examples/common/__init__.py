"""What the example scripts share with the `gluon-mp` command, in whose package it is described."""

from gluon_mp._cli.common import *  # noqa: F403
