"""One panel of a summary: a data frame of numbers becomes a grid of formatted cells."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import pandas as pd

from rieszreg.report.grid import Cell, Grid
from rieszreg.report.numbers import (
    Number,
    format_column,
    format_error,
    format_number,
    shared_decimals,
)


def panel_grid(panel: pd.DataFrame, alpha: float, statistic: str, fixed: Mapping[str, int]) -> Grid:
    headings = {
        "estimate": "coef",
        "se": "std err",
        "statistic": statistic,
        "pvalue": f"P>|{statistic}|",
        "lower": f"[{alpha / 2:.10g}",
        "upper": f"{1 - alpha / 2:.10g}]",
    }
    names = [str(name) for name in panel.columns]
    values = [column.tolist() for _, column in panel.items()]
    floats = {
        name: [float(value) if _is_number(value) else math.nan for value in column]
        for name, column in zip(names, values, strict=True)
    }
    decimals = None
    if "estimate" in floats:
        decimals = shared_decimals(floats["estimate"], floats.get("se", [math.nan] * len(panel)))

    columns: list[list[Cell]] = [[_row_label(label) for label in panel.index]]
    align = ["left"]
    for name, column in zip(names, values, strict=True):
        if name in fixed:
            texts = [format_number(value, fixed[name]) for value in floats[name]]
        else:
            texts = _format(name, floats[name], decimals)
        cells = [
            Number(text) if _is_number(value) else _word(value)
            for value, text in zip(column, texts, strict=True)
        ]
        columns.append(cells)
        is_text = any(cells) and not any(isinstance(cell, Number) for cell in cells)
        align.append("left" if is_text else "right")
    corner = ", ".join(str(name) for name in panel.index.names if name is not None)
    header = [corner, *(headings.get(name, name) for name in names)]
    return Grid([header], list(zip(*columns, strict=True)), align)


def _format(name: str, values: list[float], decimals: list[int | None] | None) -> list[str]:
    if name in ("statistic", "pvalue"):
        return [format_number(value, 3 if not abs(value) >= 1e6 else None) for value in values]
    in_units_of_estimate = name in ("estimate", "se") or name.endswith(("lower", "upper"))
    if decimals is None or not in_units_of_estimate:
        return format_column(values)
    formatter = format_error if name == "se" else format_number
    return [formatter(*pair) for pair in zip(values, decimals, strict=True)]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and value == value


def _word(value: Any) -> str:
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return "" if pd.isna(value) is True else str(value)


def _row_label(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_row_label, label))
    return f"{label:.8g}" if isinstance(label, float) else str(label)
