"""The operator table, under the names that `mxnet.contrib.amp.lists` gives it.

As in stock, adding an operator to the 16-bit or the float32 list before `amp.init` moves it there.
"""

from . import symbol_bf16, symbol_fp16

__all__ = ["symbol_bf16", "symbol_fp16"]
