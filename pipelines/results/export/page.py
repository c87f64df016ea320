"""The parts that reports are made of. Arguments called `content` are HTML; all others are escaped here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

from matrixops.errors import flag

# The browser itself then refuses scripts and the network, whatever a name in the data says.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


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
        f'<li class="{style}" style="--share:{100 * share:.0f}%">'
        f'<bdi title="{escape(label)}">{escape(label)}</bdi><span>{escape(figure)}</span></li>'
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], style: str = "numbers") -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{style}"><tr>{head}</tr>{body}</table>'


def settings_section(settings: Mapping[str, Any]) -> str:
    rows = [(flag(name), _shown(value)) for name, value in settings.items() if value]
    return section("Settings", "Those left out are unset or 0.", table(("Option", "Value"), rows, "settings"))


def _shown(value: Any) -> str:
    """A path loses its folders, since a report gets passed around."""
    return "yes" if value is True else re.sub(r"^(/|hdfs://).*/", "", str(value))


def data_name(summary: Mapping[str, Any]) -> str:
    return _shown(summary["data"])


def data_size(summary: Mapping[str, Any]) -> str:
    return f"{' × '.join(f'{size:,}' for size in summary['shape'])}, with {summary['entries']:,} entries"
