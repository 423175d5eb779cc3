"""patsy's coding of categorical factors, for `dictionary="as_written"`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations

from scipy import sparse

from rieszreg.data.columns import show
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import Factor
from rieszreg.exceptions import FormulaError, listing
from rieszreg.formula.contrasts import code


def contrast_coded(factor: Factor) -> Factor:
    """Code the factor by its own contrasts, or else against its first level."""
    assert factor.levels is not None
    levels = list(factor.levels)
    try:
        matrix, names = code(factor.contrast, levels)
    except Exception as error:
        raise FormulaError(
            f"The contrasts of {factor.label} do not fit its levels ({error}). The levels are "
            f"{listing(map(show, levels))}."
        ) from None
    return factor.coded(sparse.csr_array(matrix), tuple(names))


def full_rank_terms(terms: list[Term], intercept: bool) -> Iterator[tuple[Term, Term]]:
    """Yield each written term with its coded parts, leaving out what earlier terms span."""
    reduced = cache(contrast_coded)
    spanned: dict[frozenset[Factor], set[frozenset[Factor]]] = defaultdict(set)
    if intercept:
        spanned[frozenset()].add(frozenset())
    for term in sorted(terms, key=lambda term: len(term.factors)):
        discrete = [factor for factor in term.factors if factor.levels is not None]
        seen = spanned[frozenset(term.factors) - set(discrete)]
        # Each part maps its factors to whether they keep every level.
        parts = [
            dict.fromkeys(subset, False)
            for size in range(len(discrete) + 1)
            for subset in combinations(discrete, size)
            if frozenset(subset) not in seen
        ]
        seen.update(frozenset(part) for part in parts)
        while _absorb_one(parts):
            pass
        for part in parts:
            kept = [factor for factor in term.factors if factor.levels is None or factor in part]
            coded = Term(tuple(f if part.get(f, True) else reduced(f) for f in kept))
            if coded.width:
                yield term, coded


def _absorb_one(parts: list[dict[Factor, bool]]) -> bool:
    """Merge a part into one with one more factor, which then keeps every level."""
    for i, short in enumerate(parts):
        for long in parts[i + 1 :]:
            if len(long) == len(short) + 1 and short.items() <= long.items():
                long[next(factor for factor in long if factor not in short)] = True
                del parts[i]
                return True
    return False
