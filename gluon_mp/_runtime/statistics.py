"""Snapshots running statistics before a forward pass, to restore them if the step is skipped.

A statistic is a parameter that was declared with `differentiable=False`, or that an operator takes
as an auxiliary state, as BatchNorm does. A skipped step leaves every other parameter alone.
"""

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from mxnet import autograd, nd
from mxnet.gluon import Parameter

from .._arrays.casts import convert, is_native
from .._dtypes import FLOAT32, FLOATS
from .._mxnet.arrays import dtype_of, invoke, is_on_cpu, unrecorded
from .._mxnet.gluon.buffers import classic, is_buffer, is_constant, storage
from .._mxnet.multi_tensor import copy_all
from .._native.fused_step import copier


class Owner(Enum):
    """Which Trainer updates a statistic's layer, relative to the Trainer that is stepping."""

    SELF = auto()
    NOBODY = auto()
    OTHER = auto()
    OTHER_ACCUMULATING = auto()


@dataclass(eq=False)
class _Moment:
    """When some snapshots were taken. They share this object, so a step releases all at once."""

    taken_at: int = 0
    #: False once one of the snapshots has been dropped, or has got another `_Moment`.
    is_whole: bool = True


@dataclass
class _Snapshot:
    arrays: list[nd.NDArray]
    copies: list[nd.NDArray]
    moment: _Moment

    def move_to(self, moment: _Moment) -> None:
        self.moment.is_whole, self.moment = False, moment


_snapshots: weakref.WeakKeyDictionary[Parameter, _Snapshot] = weakref.WeakKeyDictionary()
#: A moment is here from a step's first forward pass to its end, so later passes keep its copies.
_held: weakref.WeakSet[_Moment] = weakref.WeakSet()
#: The parameters that an operator has taken as auxiliary states.
_auxiliary: weakref.WeakSet[Parameter] = weakref.WeakSet()
#: The `Group` of each statistic that eager code reads by itself.
_singles: weakref.WeakKeyDictionary[Parameter, "Group"] = weakref.WeakKeyDictionary()
#: A logical clock, which orders snapshots and steps.
now = itertools.count(1).__next__


class Group:
    """The statistics among `params`, which one forward pass reads. It copies them in one call."""

    def __init__(self, params: Iterable[Parameter]) -> None:
        self._params = [weakref.ref(param) for param in params if _is_statistic(param)]
        self._arrays: list[list[nd.NDArray] | None] = []
        self._moment = _Moment(is_whole=False)
        self._copiers: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._params)

    def before_pass(self) -> None:
        """Snapshots the statistics that have no snapshot for this step yet."""
        params = list(map(weakref.ref.__call__, self._params))
        arrays = list(map(storage, params))
        if not (self._moment.is_whole and all(map(operator.is_, arrays, self._arrays))):
            self._arrays = arrays
            self._regroup(params)
        if self._moment not in _held:
            for copy in self._copiers:
                copy()
            self._moment.taken_at = now()
            _held.add(self._moment)

    def _regroup(self, params: Sequence[Parameter]) -> None:
        found = [snapshot for param in params if (snapshot := _snapshot_of(param))]
        due = [snapshot for snapshot in found if snapshot.moment not in _held]
        self._moment = _Moment(is_whole=len(due) == len(found))
        by_device = defaultdict(list)
        for snapshot in due:
            snapshot.move_to(self._moment)
            for array, copy in zip(classic(snapshot.arrays), snapshot.copies, strict=True):
                by_device[array.context].append((array, copy))
        self._copiers = [_copier(*zip(*pairs, strict=True)) for pairs in by_device.values()]


def _copier(sources: Sequence[nd.NDArray], targets: Sequence[nd.NDArray]) -> Callable[[], None]:
    """A function that copies arrays of one device, in as few launches as that device allows."""
    if is_native(sources[0]):
        return copier(sources, targets)
    is_at_once = not is_on_cpu(sources[0]) and set(map(dtype_of, sources)) == {FLOAT32}

    def copy() -> None:
        with unrecorded():
            if is_at_once and len(sources) > 1:
                return copy_all(sources, targets)
            for source, target in zip(sources, targets, strict=True):
                invoke("_copyto", [source], target)

    return copy


def _snapshot_of(param: Parameter) -> _Snapshot | None:
    arrays = storage(param)
    if arrays is None or arrays[0].stype != "default" or dtype_of(arrays[0]) not in FLOATS:
        return None
    if param not in _snapshots or _snapshots[param].arrays is not arrays:
        forget(param)
        copies = [nd.empty(x.shape, x.context, x.dtype) for x in classic(arrays)]
        _snapshots[param] = _Snapshot(arrays, copies, _Moment())
    return _snapshots[param]


def _is_statistic(param: Parameter) -> bool:
    return (is_buffer(param) or param in _auxiliary) and not is_constant(param)


def note_auxiliary(params: Iterable[Parameter]) -> None:
    """Called with the parameters that an operator takes as auxiliary states."""
    _auxiliary.update(params)


def before_use(param: Parameter) -> None:
    """Called when a forward pass in training mode reads a parameter that has no gradient."""
    if not _is_statistic(param):
        return
    snapshot = _snapshots.get(param)
    if not (snapshot and snapshot.moment in _held and snapshot.arrays is storage(param)):
        (_singles.get(param) or _singles.setdefault(param, Group([param]))).before_pass()


def forget(param: Parameter) -> None:
    """Drops the snapshot when the program sets a value, so that a skipped step keeps that value."""
    if snapshot := _snapshots.pop(param, None):
        snapshot.moment.is_whole = False


def are_any() -> bool:
    """Whether any statistic has a snapshot."""
    return bool(_snapshots)


def release(since: int) -> None:
    """A quicker `settle`, for a step that was not skipped while no other Trainer accumulates."""
    _held.difference_update([moment for moment in _held if moment.taken_at > since])


def settle(skipped: bool, since: int, owner_of: Callable[[Parameter], Owner]) -> None:
    """Ends a step. Snapshots taken after `since` are restored if it `skipped`, and released."""
    for param, snapshot in list(_snapshots.items()):
        moment = snapshot.moment
        if moment.taken_at <= since or snapshot.arrays is not storage(param):
            continue
        owner = owner_of(param)
        if skipped:
            _restore(snapshot, only_damage=owner not in (Owner.SELF, Owner.NOBODY))
        if moment in _held and owner is not Owner.OTHER_ACCUMULATING:
            snapshot.move_to(_Moment(moment.taken_at))


def _restore(snapshot: _Snapshot, only_damage: bool) -> None:
    with autograd.pause():
        for array, copy in zip(classic(snapshot.arrays), snapshot.copies, strict=True):
            if only_damage:
                # A layer of another Trainer keeps its new statistics, unless they are not finite.
                wide = convert(array, FLOAT32)
                sound = nd.broadcast_like(wide.sum(keepdims=True) * 0 == 0, wide)
                copy = convert(nd.where(sound, wide, convert(copy, FLOAT32)), dtype_of(array))
            invoke("_copyto", [copy], array)
