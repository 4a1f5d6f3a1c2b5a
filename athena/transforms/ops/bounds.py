"""Parameter types. Their bounds are checked when a transformation is built, and limit its cost."""

from typing import Annotated

from pydantic import AfterValidator, Field


def _require_odd(size: int) -> int:
    """Return `size`, or raise ValueError if it is even."""
    if size % 2 == 0:
        raise ValueError(f"the window size must be odd, got {size}")
    return size


FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
PositiveFloat = Annotated[float, Field(gt=0, le=1000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
WindowSize = Annotated[int, Field(ge=1, le=15)]
OddWindowSize = Annotated[int, Field(ge=3, le=99), AfterValidator(_require_odd)]
Radius = Annotated[int, Field(ge=1, le=5)]
IterationCount = Annotated[int, Field(ge=1, le=1000)]
