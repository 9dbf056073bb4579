"""The types of stored tokens, by the codes that an `.idx` has for them."""

from __future__ import annotations

from typing import Any

import numpy as np

_NAMES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
"""Megatron has 6 and 7 for floats, and lacks 9, which is fairseq's."""
DTYPES: dict[int, np.dtype[Any]] = {code: np.dtype(name) for code, name in _NAMES.items()}
WIDTHS = {code: dtype.itemsize for code, dtype in DTYPES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}
