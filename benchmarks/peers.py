"""Other packages on the registry's draws. Each method gives an estimate and its 95% limits.

Each imports its own package, so that no method's memory counts another's.
"""

import io
import shutil
import subprocess
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from designs import DESIGNS, named
from measure import alone, fit, over_draws, show, timed

FOLDS = 5


def _columns(draw, letter):
    return [name for name in draw.data if name[0] == letter and name[1:].isdigit()]


def default(draw, **options):
    result = fit(draw, **options)
    return result.params.iloc[0], *result.conf_int().iloc[0]


def linear(draw):
    """It does the peers' work: plain controls, with no bends and no search, on one split."""
    call, _, *effects = draw.formula.split(" | ")
    formula = " | ".join([call, " + ".join(_columns(draw, "x")), *effects])
    return default(replace(draw, formula=formula), dictionary="linear", repeats=1)


def _lasso_and_logit():
    """They are at their defaults, but a logit tuned for accuracy would give poor propensities."""
    from sklearn.linear_model import LassoCV, LogisticRegressionCV

    return LassoCV(), LogisticRegressionCV(scoring="neg_log_loss")


def doubleml(draw, learners=None):
    import doubleml as peer

    np.random.seed(0)  # noqa: NPY002 (DoubleML draws its folds from the global state)
    regressor, classifier = learners or _lasso_and_logit()
    data, instruments = draw.data, _columns(draw, "z") or None
    controls = [c for c in data if c not in ("y", "d", *(instruments or ()))]
    given = peer.DoubleMLData(data, "y", "d", controls, instruments)
    if instruments:
        model = peer.DoubleMLPLIV(given, regressor, regressor, regressor, n_folds=FOLDS)
    elif "qte(" in draw.formula:
        levels = [0.1, 0.25, 0.5, 0.75, 0.9]
        model = peer.DoubleMLQTE(given, classifier, classifier, levels, n_folds=FOLDS)
    elif "ate(" in draw.formula:
        model = peer.DoubleMLIRM(given, regressor, classifier, n_folds=FOLDS)
    else:
        model = peer.DoubleMLPLR(given, regressor, regressor, n_folds=FOLDS)
    return model.fit().coef[0], *model.confint().iloc[0]


def lightgbm(draw):
    """DoubleML with 300 trees of 10 leaves."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    trees = {"n_estimators": 300, "learning_rate": 0.05, "num_leaves": 10}
    trees |= {"n_jobs": 1, "verbose": -1}
    return doubleml(draw, (LGBMRegressor(**trees), LGBMClassifier(**trees)))


def econml(draw):
    from econml.dr import LinearDRLearner

    (lasso, logit), data = _lasso_and_logit(), draw.data
    model = LinearDRLearner(
        model_regression=lasso, model_propensity=logit, cv=FOLDS, random_state=0
    )
    model.fit(data["y"].to_numpy(), data["d"].to_numpy(), W=data[_columns(draw, "x")].to_numpy())
    return model.ate(), *model.ate_interval(alpha=0.05)


def grf(draw):
    """R times itself, and gives the seconds last."""
    with tempfile.TemporaryDirectory() as folder:
        draw.data.to_csv(file := Path(folder, "draw.csv"), index=False)
        output = subprocess.check_output(["Rscript", Path(__file__).with_name("grf.R"), file])
    estimate, se, spent = map(float, output.replace(b"NA", b"nan").split())
    return estimate, estimate - 1.96 * se, estimate + 1.96 * se, spent


def pyfixest(draw):
    from pyfixest import feols

    controls, instruments = (" + ".join(_columns(draw, letter)) for letter in "xz")
    if instruments:
        result = feols(f"y ~ {controls} | d ~ {instruments}", draw.data, vcov="hetero")
    else:
        result = feols(f"y ~ d + {controls} | unit + year", draw.data, vcov={"CRV1": "unit"})
    return result.coef()["d"], *result.confint().loc["d"]


def diff_diff(draw):
    from diff_diff import CallawaySantAnna

    keys = "y", "unit", "time", "first", _columns(draw, "x")
    result = CallawaySantAnna().fit(draw.data, *keys, aggregate="event_study")
    return result.overall_att, *result.overall_conf_int


def rdrobust(draw):
    import rdrobust as peer

    controls = draw.data[_columns(draw, "x")]
    score = draw.data["score" if "score" in draw.data else "margin"]
    with redirect_stdout(io.StringIO()):
        result = peer.rdrobust(draw.data["y"], score, covs=controls if controls.size else None)
    return result.coef.iloc[0, 0], *result.ci.loc["Robust"]


# The designs of each contest, and its methods. Times are divided by the first one's.
CONTESTS = {
    "lassos": (
        "small sparse dense_outcome dense_propensity both_dense wide weak_overlap rare_treatment "
        "nonlinear curved",
        [linear, default, doubleml, econml, grf],
    ),
    "boosting": ("interacting network many_rules geography", [default, lightgbm]),
    "qte": ("quantiles", [default, lightgbm]),
    "panels": ("panel_10k panel_1m", [default, linear, pyfixest]),
    "did": ("did_50_3 did_3000_4 did_3000_29", [default, diff_diff]),
    "pliv": ("pliv_1 pliv_5 pliv_100 pliv_100k", [default, linear, pyfixest, doubleml]),
    "rd": ("sharp elections", [default, rdrobust]),
    "large_rd": ("rd_1m rd_1m_controls", [default, rdrobust]),
}


def _is_installed(method):
    if method is grf:
        probe = ["Rscript", "-e", "library(grf)"]
        return shutil.which("Rscript") and not subprocess.run(probe, capture_output=True).returncode
    return method in (linear, default) or find_spec(method.__name__)


def _in_turn(methods, draw):
    found, truth = {}, np.nan if callable(draw.truth) else np.ravel(draw.truth)[0]
    for method in methods:
        (estimate, lower, upper, *own), spent = timed(partial(method, draw))
        values = {"seconds": own[0] if own else spent, "square": (estimate - truth) ** 2}
        values |= {"coverage": lower <= truth <= upper, "width": upper - lower}
        found |= {f"{method.__name__} {key}": value for key, value in values.items()}
    return found


def peers(options):
    """Median time and error beside other packages, in some contests or on some of their designs."""
    for contest, (designs, every) in CONTESTS.items():
        wanted = options.names or CONTESTS
        names = [name for name in named(designs.split()) if {name, contest} & set(wanted)]
        methods, lines = [method for method in every if names and _is_installed(method)], []
        for name in names:
            fits = over_draws(partial(_in_turn, methods), name, options)
            for method in (method.__name__ for method in methods):
                spent = fits[f"{method} seconds"]
                line = {"design": name, "method": method, "seconds": spent.median()}
                line["÷ first"] = (spent / fits[f"{methods[0].__name__} seconds"]).median()
                line["RMSE"] = fits[f"{method} square"].mean() ** 0.5
                line |= {key: fits[f"{method} {key}"].mean() for key in ("coverage", "width")}
                lines.append(line)
        if lines:
            show(lines)


def memory(options):
    """The peak MB of a process that makes one fit of the design `sparse`, imports included."""
    draw = DESIGNS["sparse"].draw(np.random.default_rng(options.seed))
    methods = filter(_is_installed, (default, doubleml, econml))
    show([{method.__name__: alone(partial(method, draw))[1] for method in methods}])


PARTS = [peers, memory]
