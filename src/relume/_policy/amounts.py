"""Reading amounts of memory as people write them."""

from __future__ import annotations

import numbers
import re

from relume.errors import _OptionError

_AMOUNT = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])(i?))?(b?)\s*", re.I)


def size_bytes(value: object, option: str) -> int:
    """From "4GiB", "500 MB" or a number of bytes. "4G" and "4Gi" are 4GiB, as for Slurm's --mem."""
    amount = -1.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str) and (match := _AMOUNT.fullmatch(value)):
        number, prefix, binary, letter = match.groups()
        amount = float(number) * (1000 if letter and not binary else 1024) ** " kmgt".index((prefix or " ").lower())
    if not 0 <= amount < 1 << 62 or 0 < amount < 1:
        raise _OptionError(f'{option} must be a number of bytes or a size such as "4GiB" or "500MB", not {value!r}')
    return int(amount)
