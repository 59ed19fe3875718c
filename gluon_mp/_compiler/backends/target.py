"""What a back end provides, and what a graph is compiled for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..._ir.graph import Pass
from ..._ir.verifier import Check
from ..._ops.dtype_rules import Setting


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    #: Gives the passes that choose layouts and kernels, once the dtypes are chosen.
    planning: Callable[["Target"], Iterable[Pass]] = lambda target: ()
    #: Gives the passes that rewrite a planned graph in operators that MXNet can run.
    lowering: Callable[["Target"], Iterable[Pass]] = lambda target: ()
    #: Gives what the verifier checks in a planned graph, besides what it checks in any graph.
    checks: Callable[["Target"], Iterable[Check]] = lambda target: ()
    #: Whether the bodies of `foreach`, `while_loop` and `cond` run in 16 bits too.
    compiles_bodies: bool = True


@dataclass(frozen=True)
class Target:
    """Everything that a graph is compiled for, apart from its inputs."""

    setting: Setting
    backend: Backend
    training: bool
    #: Whether 16-bit outputs are cast to float32.
    widen_outputs: bool = True
    #: False for an executor's graph, whose backward pass no Trainer can scale.
    may_have_trainer: bool = True
    #: Whether the graph is the body of a control-flow operator.
    is_body: bool = False
    #: Whether the graph is for stock MXNet to load. It then gets no input for the loss scale.
    is_exported: bool = False
