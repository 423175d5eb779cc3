"""Debiased machine learning with formulas: dml("y ~ ate(d) | x1 + x2", data).summary()."""

from rieszreg import datasets
from rieszreg.api import DML, dml
from rieszreg.exceptions import (
    DataError,
    FormulaError,
    OverlapError,
    RieszError,
    RieszWarning,
    SizeError,
)
from rieszreg.functionals import register
from rieszreg.learners.selectors import Dantzig, Lasso
from rieszreg.report.escape import Latex
from rieszreg.report.table import coefplot, table
from rieszreg.results.diagnostics import Diagnostics
from rieszreg.results.parameters import Parameters
from rieszreg.results.results import Results
from rieszreg.results.sensitivity import Sensitivity
from rieszreg.specification.dependence import HAC, Conley

__version__ = "0.2.0"
__all__ = [
    "DML",
    "HAC",
    "Conley",
    "Dantzig",
    "DataError",
    "Diagnostics",
    "FormulaError",
    "Lasso",
    "Latex",
    "OverlapError",
    "Parameters",
    "Results",
    "RieszError",
    "RieszWarning",
    "Sensitivity",
    "SizeError",
    "coefplot",
    "datasets",
    "dml",
    "register",
    "table",
]
