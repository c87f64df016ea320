"""The parts that reports are made of. Arguments called `content` are HTML; all others are escaped here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from matrixops.errors import flag

# The browser itself then refuses scripts and the network, whatever a name in the data says.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
LONGEST_NAME = 120


@cache
def _style() -> str:
    return Path(__file__).with_name("page.css").read_text(encoding="utf-8")


def page(title: str, subtitle: str, figures: Mapping[str, str], content: str) -> str:
    tiles = "".join(f"<div><dt>{escape(k)}</dt><dd>{escape(v)}</dd></div>" for k, v in figures.items())
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title>\n<style>\n{_style()}</style></head>\n<body>"
        f"<header><div><h1>{escape(title)}</h1><p>{escape(subtitle)}</p></div>"
        f'<dl class="figures">{tiles}</dl></header>\n'
        f"{content}<footer>Made by factorflow</footer></body></html>\n"
    )


def section(title: str, note: str, content: str) -> str:
    return f'<section><h2>{escape(title)}</h2><p class="note">{escape(note)}</p>{content}</section>\n'


def panels(contents: Iterable[str]) -> str:
    return f'<div class="panels">{"".join(contents)}</div>'


def bar(label: str, share: float, figure: str = "", style: str = "") -> str:
    """One item of a list whose items are shaded in proportion to their `share` of the largest."""
    return (
        f'<li style="--share:{100 * share:.0f}%;{style}">{name_tag(label)}<span>{escape(figure)}</span></li>'
    )


def name_tag(name: str) -> str:
    """A very long one is cut in the middle, since such names often differ only in their endings."""
    half = LONGEST_NAME // 2
    return f"<bdi>{escape(name if len(name) <= LONGEST_NAME else f'{name[:half]}…{name[-half:]}')}</bdi>"


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], style: str = "numbers", links: Sequence[str] = ()
) -> str:
    """Each of `links` is where the first cell of its row leads."""
    head, body = "".join(f"<th>{escape(heading)}</th>" for heading in headings), []
    for row, link in zip_longest(rows, links):
        cells = [escape(str(cell)) for cell in row]
        cells[0] = f'<a href="{escape(link)}">{cells[0]}</a>' if link else cells[0]
        body.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    return f'<table class="{style}"><tr>{head}</tr>{"".join(body)}</table>'


def heat_table(
    strengths: np.ndarray, rows: Sequence[str], columns: Sequence[str], counts: np.ndarray | None = None
) -> str:
    """Strengths are from -1 to 1. It scrolls sideways where it is wider than the page."""

    def cell(i: int, j: int) -> str:
        shade = f' style="--s:{percent}%"' if (percent := round(100 * abs(strengths[i, j]))) else ""
        figure = f"{counts[i, j]:,}" if counts is not None and counts[i, j] else ""
        return f"""<td{shade}{' class="low"' * bool(strengths[i, j] < 0)}>{figure}</td>"""

    head = "".join(f"<th>{escape(column)}</th>" for column in columns)
    body = "".join(
        f"<tr><th>{name_tag(row)}</th>{''.join(cell(i, j) for j in range(len(columns)))}</tr>"
        for i, row in enumerate(rows)
    )
    return f'<div class="heat"><table><tr><th></th>{head}</tr>{body}</table></div>'


def settings_section(settings: Mapping[str, Any]) -> str:
    rows = [(flag(name), _shown(value)) for name, value in settings.items() if value]
    return section("Settings", "Those left out are unset or 0.", table(("Option", "Value"), rows, "settings"))


def _shown(value: Any) -> str:
    """A path loses its folders, since a report gets passed around."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return "yes" if value is True else re.sub(r"(^|(?<=[,=]))(/|hdfs://)[^,]*/", "", str(value))


def data_name(summary: Mapping[str, Any]) -> str:
    return _shown(summary.get("origin", summary["data"]))


def data_size(summary: Mapping[str, Any]) -> str:
    return f"{' × '.join(f'{size:,}' for size in summary['shape'])}, with {summary['entries']:,} entries"
