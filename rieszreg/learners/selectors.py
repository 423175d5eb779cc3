"""The two ℓ1 estimators that users choose between, and the defaults that build on the lasso."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from rieszreg.exceptions import RieszError

PENALTIES = ("auto", "cv", "plugin", "paper")


@dataclass(frozen=True)
class Selector:
    penalty: str | float = "auto"
    name: ClassVar[str]
    is_dense: ClassVar[bool] = False  # whether it adds a ridge part

    def __post_init__(self) -> None:
        penalty = self.penalty
        number = isinstance(penalty, Real) and 0 <= float(penalty) < np.inf
        if not number and not (isinstance(penalty, str) and penalty in PENALTIES):
            raise RieszError(
                f"penalty={penalty!r} is not known. Use 'auto', 'cv', 'plugin', 'paper' or a "
                "finite number that is not negative."
            )

    def __str__(self) -> str:
        return self.name if self.penalty == "auto" else f"{self.name}, penalty {self.penalty}"


class Lasso(Selector):
    """The lasso: minimize t′Gt − 2M′t + 2λ Σ Dⱼ|tⱼ|.

    Args:
        penalty: `"auto"` is `"cv"` for the representer and `"plugin"` for the regression.
            `"cv"` picks λ by the held-out loss. `"plugin"` sets it by formula, and refits least
            squares on what is selected. `"paper"` is the published rule, meant for
            `dictionary="as_written"`. A number is λ on standardized columns.
    """

    name = "lasso"


class Dantzig(Selector):
    """The generalized Dantzig selector: minimize Σ|tⱼ| subject to |Gt − M|ⱼ ≤ λDⱼ.

    Args:
        penalty: As for `Lasso`.
    """

    name = "Dantzig selector"


class Balancing(Lasso):
    """The default representer, which `learners/defaults.py` fits on the whole sample."""

    name = "balancing"
    is_dense = True


class Lava(Lasso):
    """The default regression: the lasso, and then a ridge part from `learners/defaults.py`."""

    name = "lava"
    is_dense = True
