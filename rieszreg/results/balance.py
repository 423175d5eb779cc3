"""How far weighting by α is from doing to each control what the functional does.

The representer satisfies E[α·s] = E[m(W, s)] for every control s. The gap between the two sides
is the difference in means between arms, or for a continuous treatment its covariance with s.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import SHARE
from rieszreg.crossfit.task import Block, Task, block_spans
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.scores import Fitted, averaged

_ALPHA, _MASS = "\0alpha", "\0mass"


@dataclass(frozen=True)
class Unadjusted:
    """The representer of a fit without controls, on the treatment's unpenalized columns."""

    moving: np.ndarray
    slopes: np.ndarray
    loss: float  # of the tilt times this representer

    @classmethod
    def of(cls, member: Fitted, weights: np.ndarray, tilt: np.ndarray) -> Unadjusted:
        study, dictionary = member.study, member.study.task.dictionary
        pilot, positions = study.pilot, study.pilot_positions
        weights, tilt = weights[positions] / weights[positions].sum(), tilt[positions]
        free = dictionary.pairs[dictionary.free & (dictionary.pairs[:, 1] == 0), 0]
        moving = np.union1d(free if member.effect.moves else [], [0]).astype(np.intp)
        design, drives = pilot.moving[moving], pilot.drives[member.index, moving].copy()
        own = member.effect.weight
        signs = sum(other.sign for other in study.outside.get(member.index, []))
        drives[0] += signs * (1.0 if own is None else own(pilot.rows))
        mass = weights * tilt
        slopes = np.linalg.lstsq((design * mass) @ design.T, drives @ mass, rcond=None)[0]
        losses = (slopes @ design) ** 2 - 2 * slopes @ drives
        study.release()
        return cls(moving, slopes, float(losses @ (mass * tilt)))


def _block_sums(block: Block, effect: int, plain: Unadjusted, probe: int) -> np.ndarray:
    """Sums of each static column times the gaps before and after, one, and itself."""
    mass, drive, t = block.rows[_MASS], block.drives[effect, probe], block.moving[probe]
    before = plain.slopes @ block.moving[plain.moving] * t - drive
    after = block.rows[_ALPHA] * t - drive
    sums = block.static @ (np.array([before, after, np.ones(block.n), before**2]) * mass).T
    return np.vstack([sums.T, (block.static * block.static) @ mass])


def _sums(task: Task, effect: int, plain: Unadjusted, probe: int, rows: Rows) -> np.ndarray:
    return np.sum([_block_sums(block, effect, plain, probe) for _, block in task.blocks(rows)], 0)


def _outside_sums(dictionary: Dictionary, rows: Rows) -> np.ndarray:
    parts = (columns.take(rows, span) for span in block_spans(dictionary, columns.length(rows)))
    return np.sum([dictionary.static.matrix(p, len(p[SHARE])) @ p[SHARE] for p in parts], axis=0)


def balance(member: Fitted, mass: np.ndarray, plain: Unadjusted) -> pd.DataFrame:
    """A row for each control, in its standard deviations. `mass` weights the study's rows."""
    study, effect, dictionary = member.study, member.effect, member.study.task.dictionary
    # Redrawing a treatment leaves each control's mean alone, and removes their covariance.
    treatments = [t for t in dictionary.moving.terms if t.variables == set(effect.moves)]
    probe = int(dictionary.moving.positions(treatments[0])[0]) if effect.profile else 0
    sample = study.sample.assign({_ALPHA: averaged(member.riesz()), _MASS: mass})
    summing = partial(_sums, study.task.portable, member.index, plain, probe)
    sums = np.sum(list(sample.map(summing, [*study.task.reads, _ALPHA, _MASS])), axis=0)
    means = sums / sums[2, 0]
    gaps, (centre, contrast, square) = means[:2], means[2:]
    own = study.effect_weight(member.index)
    share = 1.0 if own is None else float(np.average(own, weights=mass))
    for other in study.outside.get(member.index, []):
        parts = other.sample.map(partial(_outside_sums, dictionary), [*dictionary.reads, SHARE])
        gaps = gaps - other.sign * share * sum(parts)
    in_means = effect.samples or study.compared_arms(member.index)
    size = share if in_means else np.sqrt(contrast[0]) or 1.0
    spread = np.sqrt(np.maximum(square - centre**2, 0))
    shown = spread > 1e-6 * np.sqrt(square)
    for term in dictionary.static.terms:
        if any(factor.is_bend for factor in term.factors):
            shown[dictionary.static.positions(term)] = False
    centred = (gaps - gaps[:, :1] * centre)[:, shown] / spread[shown] / size
    names = pd.Index(dictionary.static.names(), name="control")[shown]
    return pd.DataFrame(centred.T, names, ["before", "after"])
