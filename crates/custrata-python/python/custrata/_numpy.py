"""Checks of what `numpy.asarray` makes of other libraries' columns and tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from custrata._errors import InvalidInputError

# From here on, float64 cannot hold every integer.
_FIRST_INEXACT = 2.0**53


def refuse_rounded_integers(source: Any, array: NDArray[np.float64]) -> None:
    """Integers become float64 if some are null, or if other columns hold floats."""
    kinds = _column_types(source)
    # A single column of structs or fixed-size lists also has two dimensions.
    columns = array.T if array.ndim == 2 and len(kinds) > 1 else [array]
    for number, (kind, values) in enumerate(zip(kinds, columns, strict=False)):
        if _is_wide_integer(kind) and (np.abs(values) >= _FIRST_INEXACT).any():
            raise InvalidInputError(
                f"column {number} has integers that float64 would round; fill its nulls and pass "
                "it apart from columns of other types, or cast it to float64 yourself"
            )


def _is_wide_integer(kind: Any) -> bool:
    # A pandas categorical does not name the type of its values.
    values = getattr(getattr(kind, "categories", None), "dtype", kind)
    return "int64" in str(values).lower()


def _column_types(source: Any) -> list[Any]:
    """As a pandas, Polars or Arrow column or table declares them."""
    for name in ("dtype", "type", "dtypes"):
        # A pandas table also has its columns as attributes, so ask the class.
        if hasattr(type(source), name):
            declared = getattr(source, name)
            return list(declared) if name == "dtypes" else [declared]
    return list(getattr(getattr(source, "schema", None), "types", []))
