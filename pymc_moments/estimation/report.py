"""The summary of an estimate, as text for a terminal and as HTML for a notebook."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Self

import pandas as pd

WIDTH = 88


class Summary(str):
    """Text that prints as it is, and shows as tables in a notebook."""

    html: str

    @classmethod
    def of(
        cls, title: str, table: pd.DataFrame, facts: Mapping[str, str], notes: Sequence[str]
    ) -> Self:
        """Lay out a title, a table of parameters, labelled facts and closing notes."""
        cells = format_cells(table)
        indent = max(map(len, facts)) + 2
        lines = [title, "", cells.to_string(), ""]
        lines += [
            textwrap.fill(
                fact, WIDTH, initial_indent=label.ljust(indent), subsequent_indent=" " * indent
            )
            for label, fact in facts.items()
        ]
        lines += ["\n" + textwrap.fill(f"Note: {note}", WIDTH) for note in notes]
        summary = cls("\n".join(lines))
        rows = "".join(
            f'<tr><th style="text-align:left">{html.escape(label)}</th>'
            f'<td style="text-align:left">{html.escape(fact)}</td></tr>'
            for label, fact in facts.items()
        )
        summary.html = (
            f"<div><p><b>{html.escape(title)}</b></p>{cells.to_html(border=0)}<table>{rows}</table>"
            + "".join(f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes)
            + "</div>"
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Format the columns estimate, std error, z, p, lower and upper.

    Each row gets the digits that its standard error supports.
    """
    rows = []
    for estimate, error, z, p, lower, upper in table.to_numpy():
        digits = 4
        if 0 < error < abs(estimate):
            digits = min(max(4, 2 + math.ceil(math.log10(abs(estimate) / error))), 15)
        value, low, high = (f"{x:#.{digits}g}".rstrip(".") for x in (estimate, lower, upper))
        rows.append([value, f"{error:#.3g}".rstrip("."), f"{z:.2f}", f"{p:.3f}", low, high])
    return pd.DataFrame(rows, table.index, table.columns)
