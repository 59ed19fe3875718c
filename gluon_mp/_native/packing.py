"""Masters and moments in the native core's compact forms, which src/step/forms.h defines."""

import ctypes
import enum
import math
from dataclasses import dataclass

import mxnet as mx
from mxnet import nd
from mxnet.base import check_call

from .fused_step import connected

_BLOCK = 512


class Form(enum.IntEnum):
    """Checkpoints hold these names."""

    FLOAT32 = 0
    #: What a master has beyond its weight: 16 bits; 8 bits, for either dtype; nothing.
    SPLIT = 1
    COMPACT_BFLOAT16 = 2
    COMPACT_FLOAT16 = 3
    STOCHASTIC = 4
    #: A moment in 16 bits; in 8, with a sign; in 8, for one that is never negative.
    BFLOAT16 = 5
    SIGNED = 6
    MAGNITUDE = 7

    def words(self, shape: tuple[int, ...]) -> int:
        """How many 32-bit words hold a tensor."""
        if self is Form.FLOAT32:
            return math.prod(shape)
        block = _BLOCK // (2 if self in (Form.SPLIT, Form.BFLOAT16) else 4)
        headers = 8 if self in (Form.SIGNED, Form.MAGNITUDE) else 0
        return -(-math.prod(shape) // _BLOCK) * (block + headers)


# Pickles of optimizer states name this class and `Form`, so they can neither move nor be renamed.
@dataclass(eq=False)
class Packed:
    """A master or a moment that is not stored as float32."""

    form: Form
    #: Of the values.
    shape: tuple[int, ...]
    words: nd.NDArray

    @property
    def handle(self) -> ctypes.c_void_p:
        return self.words.handle

    @classmethod
    def zeros(cls, form: Form, shape: tuple[int, ...], ctx: mx.Context) -> "Packed":
        """Zeros for a moment, and for a master the weight itself."""
        return cls(form, shape, nd.zeros(form.words(shape), ctx, "int32"))

    def as_in_context(self, ctx: mx.Context) -> "Packed":
        words = self.words.as_in_context(ctx)
        return self if words is self.words else Packed(self.form, self.shape, words)

    def unpack(self, weight: nd.NDArray | None = None) -> nd.NDArray:
        """The values in float32. A master needs its weight."""
        wide = nd.empty(self.shape, self.words.context)
        _recode(wide, weight, self.words, self.form, False, 0, 0)
        return wide

    def store(
        self, wide: nd.NDArray, weight: nd.NDArray | None = None, key: int = 0, place: int = 0
    ) -> None:
        """Rounds `wide` into this, and a master into its weight too.

        `key` and `place`, which counts a tensor's moments from 1, choose the random numbers. Key 0
        rounds to nearest.
        """
        _recode(wide, weight, self.words, self.form, True, key, place)


def round_randomly(wide: nd.NDArray, weight: nd.NDArray, key: int) -> None:
    _recode(wide, weight, None, Form.STOCHASTIC, True, key, 0)


def _recode(
    wide: nd.NDArray,
    weight: nd.NDArray | None,
    words: nd.NDArray | None,
    form: Form,
    narrows: bool,
    key: int,
    place: int,
) -> None:
    handles = [None if x is None else x.handle for x in (wide, weight, words)]
    library = connected()
    if library is None:
        raise ValueError(
            f"values in the form {form.name} need the native core, which is not in use"
        )
    status = library.gmp_recode(
        *handles, int(form), ctypes.c_bool(narrows), ctypes.c_uint64(key), place
    )
    if status > 0:
        raise ValueError(f"a state in the form {form.name} does not go with its weight")
    check_call(status)
