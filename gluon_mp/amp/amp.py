"""`mxnet.contrib.amp` has its functions in a module of this name too, which programs import."""

from . import *  # noqa: F403
