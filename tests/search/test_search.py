"""The search on plain matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rieszreg.search.find import find_terms
from rieszreg.search.model import Model
from rieszreg.search.space import Space
from rieszreg.search.surfaces import Spectrum
from rieszreg.search.terms import Name, product_label


def space_of(x, **options):
    known = x - x.mean(axis=1, keepdims=True)
    return Space(x, range(len(x)), known, np.arange(len(x)), **options)


def search(x, y, **options):
    return find_terms(space_of(x, **options), [y], [], np.empty((0, len(y))), [], len(y))


def labels(x, y, **options):
    names = [Name(f"x{j}") for j in range(len(x))]
    found, _ = search(x, y, **options)
    return [product_label(each.product, names, x.__getitem__) for each in found]


def draw(seed, n=1500, p=6):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((p, n)), rng.standard_normal(n)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.permutations(range(6)), st.integers(1, 4))
def test_adding_and_removing_columns_gives_weighted_least_squares(seed, order, removed):
    x, noise = draw(seed, n=80)
    y, weights = x[0] + x[1] ** 2 + noise, np.random.default_rng(seed).uniform(0.1, 3, 80)
    model = Model(space_of(x, weights=weights), y, logit=False)
    for j in order:
        model.add(j, model.trial(x[j]))
    for j in order[1 : 1 + removed]:
        model.remove(j)
    kept = [key for key in model.keys if key != "constant"]
    design = np.column_stack([np.ones(80), x[kept].T]) * np.sqrt(weights)[:, None]
    expected = np.linalg.lstsq(design, y * np.sqrt(weights))[0][1:] / y.std()
    np.testing.assert_allclose([model.coefficient(j) for j in kept], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        (lambda x: x[1] * x[4], "x1 × x4"),
        (lambda x: x[0] * x[2] * x[5], "x0 × x2 × x5"),
        (lambda x: 4 * (x[1] > 0.5) * (x[3] <= -0.2), "(x1 > 0.5) × (x3 ≤ −0.2)"),
    ],
)
def test_a_term_is_found_alone_and_named(truth, expected):
    x, noise = draw(1)
    assert labels(x, truth(x) + x[0] + noise) == [expected]


def test_a_threshold_is_named_in_the_units_of_the_data():
    x, noise = draw(2)
    x[0], x[1] = np.round(30_000 + 8_000 * x[0], -2), np.round(42 + 10 * x[1])
    y = 5 * (x[0] > 31_200) * (x[1] <= 40) + noise
    assert labels(x, y) == ["(x0 > 31,200) × (x1 ≤ 40)"]


@pytest.mark.parametrize(
    "truth",
    [
        lambda x: np.exp(0.3 * x.sum(axis=0)),
        lambda x: 3.0 * (x[0] + x[1] - x[2] > 0.5),
        lambda x: 3.0 * (x[0] ** 2 + x[1] ** 2 + x[2] ** 2 < 2),
        lambda x: 2 * np.sin(x[0] + x[1]) * np.cos(x[2]),
    ],
    ids=["bent index", "slanted rule", "ball", "wave"],
)
def test_what_is_found_predicts_new_rows(truth):
    (x, noise), (new, _) = draw(3, n=2500), draw(4)
    y = truth(x) + 0.5 * noise
    found, surface = search(x, y)
    made = [each.product for each in found] + [surface] * (surface is not None)

    def error(terms):
        old, fresh = (
            np.vstack([np.ones(z.shape[1]), z, *(t.evaluate(z.__getitem__) for t in terms)])
            for z in (x, new)
        )
        return np.mean((np.linalg.lstsq(old.T, y)[0] @ fresh - truth(new)) ** 2)

    assert error(made) < error([]) / 4


def test_many_weak_products_join_as_a_surface():
    x, noise = draw(5, n=2000, p=12)
    slopes = np.triu(np.random.default_rng(0).choice([-0.05, 0.05], (12, 12)), 1)
    _, surface = search(x, x.sum(axis=0) + np.einsum("in,ij,jn->n", x, slopes, x) + noise)
    pairs = (surface.degrees.sum(axis=1) == 2) & (surface.degrees.max(axis=1) == 1)
    assert pairs.sum() > 55


def test_every_pair_of_forty_like_controls_is_tried():
    degrees = Spectrum(np.ones(40), range(40)).likeliest(np.ones(40, int), 400)
    assert np.count_nonzero(degrees.sum(axis=1) == 2) == 40 * 39 // 2


@pytest.mark.parametrize("kind", ["plain", "heavy tails", "uneven noise", "rare event", "clusters"])
def test_noise_seldom_gives_a_term(kind):
    count = 0
    for seed in range(10):
        rng, (x, noise), options = np.random.default_rng(seed + 99), draw(seed, n=800), {}
        if kind == "clusters":
            cluster = np.arange(800) % 40
            x[:4], noise, options = x[:4, cluster], noise + noise[cluster], {"clusters": [cluster]}
        y = {
            "heavy tails": x[0] + rng.standard_t(2, 800),
            "uneven noise": x[0] + noise * np.exp(x[1] * x[2] / 2),
            "rare event": 1.0 * (noise > 2.2),
        }.get(kind, x[0] + noise)
        found, surface = search(x, y, **options)
        count += bool(found or surface)
    assert count <= 2


def test_weights_choose_the_population():
    x, noise = draw(6)
    first = np.arange(1500) < 750
    y = np.where(first, x[0] * x[1], x[2] * x[3]) + noise
    assert labels(x, y, weights=np.where(first, 1, 1e-4)) == ["x0 × x1"]


def test_absorbed_effects_are_not_mistaken_for_terms():
    x, noise = draw(7)
    unit = np.arange(1500) // 5
    x[:2] = x[:2, unit]

    def within(columns):
        means = columns.reshape(len(columns), 300, 5).mean(axis=2)
        return columns - means[:, unit]

    y = 3 * x[0] * x[1] + x[0] * x[4] + noise
    assert "x0 × x1" in labels(x, y)
    assert labels(x, y, absorb=within) == ["x0 × x4"]


def test_a_year_is_named_without_a_comma():
    x, noise = draw(2)
    x[0] = np.round(1990 + 5 * x[0])
    assert labels(x, 5 * (x[0] > 1991) * x[1] + noise) == ["(x0 > 1991) × x1"]
