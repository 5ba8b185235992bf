"""The source of the Fortran module."""

from __future__ import annotations

from itertools import product
from string import Template

_TYPES = (
    *(f"integer(c_int{bits}_t)" for bits in (8, 16, 32, 64)),
    *("real(c_float)", "real(c_double)", "complex(c_float_complex)", "complex(c_double_complex)"),
    *("logical", "character(*)"),
)
_MAX_RANK = 7

# A contiguous pointer makes the compiler refuse what would be restored wrongly: a temporary copy, a strided section,
# or a variable that is no target, and so may be kept in a register. An argument of any type and rank can't be one.
_PROTECT = """
  integer function {name}(data) result(status)
    {declaration}
    if (associated(data)) then
      status = protect_bytes(c_loc(data), {elements} * (storage_size(data, c_size_t) / 8))
    else
      status = protect_bytes(c_null_ptr, 1_c_size_t)
    end if
  end function
"""


def module_source(template: str) -> str:
    """`template`, with a `COMB_Protect` for each type and rank."""
    functions = {}
    for number, (kind, rank) in enumerate(product(_TYPES, range(_MAX_RANK + 1))):
        name, array = f"protect_{number}", f"contiguous, dimension({','.join(':' * rank)}), " if rank else ""
        functions[name] = _PROTECT.format(
            name=name,
            declaration=f"{kind}, pointer, {array}intent(in) :: data",
            elements="size(data, kind=c_size_t)" if rank else "1",
        )
    names = "\n".join(f"    module procedure {name}" for name in functions)
    return Template(template).substitute(protect_names=names, protect_functions="".join(functions.values()))
