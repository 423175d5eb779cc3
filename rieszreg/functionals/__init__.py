"""The estimands. Each file registers its own when it is imported."""

import importlib
import pkgutil

from rieszreg.functionals.custom import register

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["register"]
