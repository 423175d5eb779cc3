"""The registry. A design turns a random generator into a `Draw`: data, a call and its truth."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from designs import averages, course, hard, large, stages, strained
from designs.averages import Draw
from rieszreg import datasets


class Design(NamedTuple):
    """`widest` is the mean half-width allowed: about 1.15 times that of a prototype that covered,
    or 1.25 to 1.4 times that of an estimator that is told the true model."""

    draw: Callable[[np.random.Generator], Draw]
    widest: float


def design(function: Callable[..., Draw], widest: float = np.inf, /, **settings: Any) -> Design:
    return Design(partial(function, **settings), widest)


SETS: dict[str, dict[str, Design]] = {
    "global": {
        "small": design(averages.binary, 0.301, n=300, p=10),
        "sparse": design(averages.binary, 0.16, n=1000, p=100),
        "dense_outcome": design(averages.binary, 0.168, n=1000, p=100, outcome=0.5),
        "dense_propensity": design(averages.binary, 0.166, n=1000, p=100, propensity=0.5),
        "both_dense": design(averages.binary, 0.171, n=1000, p=100, outcome=0.5, propensity=0.5),
        "wide": design(averages.binary, 0.274, n=400, p=300),
        "weak_overlap": design(averages.binary, 0.136, n=2000, p=30, selection=1.5),
        "rare_treatment": design(averages.binary, 0.192, n=2000, p=30, offset=-2.2),
        "nonlinear": design(averages.nonlinear, 0.114),
        "curved": design(averages.curved, 0.132),
        "treated": design(averages.treated, 0.169),
        "clustered": design(averages.clustered, 0.537),
        "survey": design(averages.survey, 0.132),
        "derivative": design(
            averages.continuous, 0.072, functional="deriv(d)", truth=averages.MEAN_COS
        ),
        "transport": design(
            averages.continuous,
            0.022,
            functional="transport(d=d + 0.3)",
            truth=averages.MEAN_COS * float(np.sin(0.3)),
        ),
        "dist_shift": design(averages.other_population, 0.153),
    },
    "local": {
        "groups": design(averages.groups, 0.292),
        "sine": design(averages.effect_curve, 0.588, n=2000, curve=averages.sine),
        "kink": design(averages.effect_curve, 0.363, n=5000, curve=averages.kink),
        "bump": design(averages.effect_curve, 0.376, n=5000, curve=averages.bump),
        "treated_curve": design(averages.treated_curve, 0.528),
        "abrevaya_hsu_lieli": design(averages.abrevaya_hsu_lieli, 0.108),
        "dose": design(averages.continuous, 0.437, functional="dose(d)", truth=np.sin),
        "slope_curve": design(
            averages.continuous, 0.624, functional="deriv(d, along=d)", truth=averages.slope_at
        ),
    },
    "interacting": {
        "product": design(course.product, 0.108),
        "rule": design(course.rule, 0.094),
        "three_way": design(course.three_way, 0.092),
        "wages": design(course.wages, 0.039),
        "nie_wager": design(course.nie_wager, 0.075),
        "bent_index": design(course.bent_index, 0.129),
        "two_cities": design(course.two_cities, 0.09),
        "product_plr": design(course.product_slope, 0.052, call="plr(d)"),
        "product_deriv": design(course.product_slope, 0.052, call="deriv(d)"),
        "product_curve": design(course.product_curve, 0.42),
        "kang_schafer": design(course.kang_schafer, 0.45),
    },
    "awkward": {
        "twins": design(course.twins, 0.172),
        "one_typo": design(course.one_typo, 0.094),
        "rare_event": design(course.rare_event, 0.006),
        "capital_city": design(course.capital_city, 0.98),
        "jump": design(course.jump, 0.55),
    },
    "panel": {
        "short_panel": design(course.short_panel, 0.105),
        "small_firms": design(course.small_firms, 0.213),
        "schools": design(course.schools, 0.115),
        "absorbed_plr": design(course.absorbed, 0.072, call="plr(d)", bend=0),
        "absorbed_deriv": design(course.absorbed, 0.098, call="deriv(d)", bend=0.25),
        "state_laws": design(course.state_laws, 0.341),
        "state_surveys": design(course.state_surveys, 0.37),
    },
    "instruments": {
        "one_instrument": design(course.instruments, 0.13, count=1, strength=0.5),
        "many_instruments": design(course.instruments, 0.14, count=100, strength=0.5),
        "weak_instruments": design(course.instruments, count=5, strength=0.03),
    },
    "cutoffs": {
        "sharp": design(course.cut_off, 0.151),
        "fuzzy": design(course.cut_off, 0.29, fuzzy=True),
        "stepped": design(course.cut_off, 0.17, step=0.04),
    },
    "distributions": {
        "quantiles": design(course.quantiles, 0.136),
        "outcomes": design(course.outcomes, 0.16),
    },
    "sturdy": {
        "small_dense": design(hard.small_dense, 0.5),
        "small_dense_att": design(hard.small_dense, 0.62, call="att(d)"),
        "firm_size": design(hard.firm_size, 0.125),
        "two_currencies": design(hard.two_currencies, 0.05),
        "network": design(hard.network, 0.12),
        "geography": design(hard.geography, 0.095),
    },
    "levels": {
        "age_dummies": design(hard.age_dummies, 0.21),
        "blocks": design(hard.blocks, 0.12, controls="C(block)"),
        "absorbed_blocks": design(hard.blocks, 0.25, controls="1 | block"),
        "growing_effect": design(hard.growing_effect, 0.33),
        "laws_that_end": design(hard.growing_effect, 0.15, ends=True),
    },
    "clustering": {
        "fifteen_states": design(hard.laws, 0.65, states=15, controls="C(a) + C(b)"),
        "periods_first": design(hard.laws, 0.33, states=50, controls="1 | b + a"),
        "triple_difference": design(hard.triple_difference, 0.57),
    },
    "bends": {
        "steep": design(hard.steep, 0.7),
        "elections": design(hard.elections, 0.06),
    },
    "unsolved": {
        "many_rules": design(hard.many_rules, 0.125),
    },
    "ratios": {
        "risk_ratio": design(stages.risk_ratio, 0.37),
        "visits": design(stages.visits, 20),
        "patents": design(stages.patents, 0.12),
        "log_odds": design(stages.log_odds, 0.185),
    },
    "mediation": {
        "mediators": design(stages.mediation, 0.18),
    },
    "stages": {
        "attrition": design(stages.attrition, 0.125),
        "two_periods": design(stages.two_periods, 0.155),
        "survival": design(stages.survival, 0.058, call="ate(d, at=[1, 2, 3])"),
        "restricted_mean": design(stages.survival, 0.1, call="rmst(d, horizon=3)"),
        "other_population": design(stages.other_population, 0.155),
        "wage_gap": design(stages.wage_gap, 0.12),
    },
    "dependence": {
        "monthly": design(stages.monthly, 0.19),
        "neighbours": design(stages.neighbours, 0.1),
        "stratified": design(stages.stratified, 0.16),
    },
    "treatments": {
        "two_prices": design(stages.two_prices, 0.135),
    },
    "clusters": {
        "two_way": design(strained.two_way),
        "twenty_clusters": design(strained.twenty_clusters, assigned_by_cluster=False),
        "twenty_assigned": design(strained.twenty_clusters, assigned_by_cluster=True),
        "cluster_dummies": design(strained.cluster_dummies),
        "fixed_effects": design(strained.fixed_effects),
    },
    "bands": {
        "uneven_groups": design(strained.uneven_groups),
        "clustered_curve": design(strained.clustered_curve),
        "weighted_curve": design(strained.weighted_curve),
        "skewed_curve": design(strained.skewed_curve),
        "heaped_curve": design(strained.heaped_curve),
        "heavy_tailed_curve": design(strained.heavy_tailed_curve),
        "transport_curve": design(strained.transport_curve),
        "worst_curve": design(strained.worst_curve),
    },
    "course": {
        "late": design(strained.instrument),
        "late_one_sided": design(strained.instrument, one_sided=True),
        "late_weak": design(strained.instrument, strength=0.03),
        "plr": design(partial(strained.simulated, datasets.simulate_partially_linear, "plr")),
        "did": design(strained.panel),
        "did_cross_sections": design(strained.panel, cross_sections=True),
        "did_staggered": design(strained.panel, **strained.staggered),
        "event_study": design(strained.event_study, **strained.staggered),
    },
    "untidy": {
        f"untidy_{kind}_{n}": design(strained.untidy, n=n, kind=kind)
        for kind, n in product(("linear", "logs", "varying", "binary"), (100, 200, 500, 1000, 2000))
    },
    "rules": {f"rule_{name}": design(strained.targeted, effect=name) for name in strained.EFFECTS},
    "timed": {
        "panel_1m": design(large.panel, units=100_000),
        "panel_10k": design(large.panel, units=1_000),
        "did_3000_29": design(large.staggered, units=3000),
        "did_3000_4": design(large.staggered, units=3000, cohorts=[10, 15, 20, 25]),
        "did_50_3": design(large.staggered, units=50, cohorts=[10, 15, 20]),
        "pliv_1": design(large.instrumented, n=2000, count=1),
        "pliv_5": design(large.instrumented, n=2000, count=5),
        "pliv_100": design(large.instrumented, n=2000, count=100),
        "pliv_100k": design(large.instrumented, n=100_000, count=1),
        "rd_1m": design(large.cut_off, controls=0),
        "rd_1m_controls": design(large.cut_off, controls=10),
    },
}
DESIGNS = {name: each for group in SETS.values() for name, each in group.items()}
# The sets in which every design must cover. No method that we know of covers in "unsolved".
SCORECARD = [name for name in list(SETS)[: list(SETS).index("clusters")] if name != "unsolved"]


def named(names: Iterable[str]) -> list[str]:
    """List the designs that some names of sets and of designs stand for."""
    found = [each for name in names for each in SETS.get(name, [name])]
    if unknown := [name for name in found if name not in DESIGNS]:
        raise SystemExit(f"There is no design {unknown[0]!r}. The sets are {', '.join(SETS)}.")
    return found
