"""Tables of how far one value lies from another."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from numvalue.errors import NumValueError

CostTable = list[list[NonNegativeFloat]]
SquashFactor = Annotated[float, Field(ge=1)]


def distances(values: Tensor) -> Tensor:
    """(K, K) from (K,)."""
    return (values - values[:, None]).abs()


def squash(table: Tensor, factor: float | None) -> Tensor:
    """Map the distances above 0 onto 1 to `factor`. On digits, 9 changes nothing."""
    if factor is None:
        return table
    greatest = table.max()
    least = table.where(table > 0, greatest).min()
    span = (greatest - least).clamp(min=torch.finfo(table.dtype).tiny)
    return torch.where(table > 0, 1 + (factor - 1) * ((table - least) / span), 0)


def gaussian(offsets: Tensor, sigma: float) -> Tensor:
    """The logarithm of an unnormalised Gaussian. With `sigma` 0, its softmax is one-hot."""
    return (-0.5 * (offsets / max(sigma, 1e-3)).square()).clamp(min=-1e30)


def check_cost(cost: CostTable | None, values: Tensor) -> None:
    if cost is None:
        return
    size, widths = len(values), sorted({len(row) for row in cost})
    if len(cost) != size or widths != [size]:
        raise NumValueError(
            f"The cost table has {len(cost)} rows of {' or '.join(map(str, widths)) or 0} entries. Give it the shape "
            f"({size}, {size}): a row for each label's value and a column for each predicted one, ascending from "
            f"{values[0]:.0f} to {values[-1]:.0f}."
        )
    for index, row in enumerate(cost):
        if row[index]:
            raise NumValueError(f"cost[{index}][{index}] is {row[index]}. A right answer must cost 0.")
