"""The worker for Python's methods: `python peer_fits.py METHOD FILE...`.

Each function imports its own package, so that no method's memory counts another's.
"""

from __future__ import annotations

import re
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FOLDS = 5
Interval = tuple[float, float, float]  # the estimate and its 95% limits


def fit_rieszreg(data: pd.DataFrame, controls: list[str], **options: Any) -> Interval:
    from rieszreg import dml

    result = dml(f"y ~ ate(d) | {' + '.join(controls)}", data, **options)
    lower, upper = result.conf_int().iloc[0]
    return result.params.iloc[0], lower, upper


def learners() -> tuple[Any, Any]:
    """A cross-validated lasso and logit, at scikit-learn's defaults.

    The exception favours the peers: tuning the logit for accuracy would give poor propensities.
    The designs' controls have unit variance, so no scaler is needed.
    """
    from sklearn.linear_model import LassoCV, LogisticRegressionCV

    return LassoCV(), LogisticRegressionCV(scoring="neg_log_loss")


def fit_doubleml(data: pd.DataFrame, controls: list[str]) -> Interval:
    from doubleml import DoubleMLData, DoubleMLIRM

    np.random.seed(0)  # noqa: NPY002 (DoubleML draws its folds from the global state)
    lasso, logit = learners()
    model = DoubleMLIRM(DoubleMLData(data, "y", "d", controls), lasso, logit, n_folds=FOLDS).fit()
    lower, upper = model.confint().iloc[0]
    return model.coef[0], lower, upper


def fit_econml(data: pd.DataFrame, controls: list[str]) -> Interval:
    from econml.dr import LinearDRLearner

    lasso, logit = learners()
    model = LinearDRLearner(
        model_regression=lasso, model_propensity=logit, cv=FOLDS, random_state=0
    )
    model.fit(data["y"].to_numpy(), data["d"].to_numpy(), W=data[controls].to_numpy())
    lower, upper = model.ate_interval(alpha=0.05)
    return model.ate(), lower, upper


FITS: dict[str, Any] = {
    "rieszreg-linear": partial(fit_rieszreg, dictionary="linear", repeats=1),
    "rieszreg-default": fit_rieszreg,
    "doubleml": fit_doubleml,
    "econml": fit_econml,
}


def peak_megabytes() -> float:
    # getrusage would not do: its peak is inherited from the parent process.
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else np.nan


def main(method: str, *files: str) -> None:
    # Printing warnings takes time, and scikit-learn's come once per fold and penalty.
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *args, **kwargs: None  # some packages reset the filters
    for file in files:
        data = pd.read_csv(file)
        controls = [column for column in data if column not in ("y", "d")]
        start = time.perf_counter()
        interval = FITS[method](data, controls)
        seconds = time.perf_counter() - start
        print("fit", *map(float, interval), seconds, peak_megabytes(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
