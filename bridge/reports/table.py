"""A table with a headline and remarks, as terminal text or HTML. Names from files are only ever text here."""

import html
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bridge.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, Group
    from rich.measure import Measurement
    from rich.text import Text

Cell = Sequence[str]  # a main line, then lesser ones
Row = Sequence[Cell]

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_MOST_OPEN_ROWS = 30  # a notebook folds a longer table away
_WORD = re.compile(r"\s*(?:→ )?[^./ ]*[./ ]*")
# The ignore classes keep MathJax from reading a key between two dollar signs as a formula.
_CLASSES = "statebridge tex2jax_ignore mathjax_ignore"
_STYLE = """<style>
.statebridge table {border-collapse: collapse; margin: .5em 0; font-size: 90%; table-layout: auto}
.statebridge th, .statebridge td {text-align: left !important; padding: .25em .8em; vertical-align: top}
.statebridge td {font-family: monospace; white-space: pre; border-top: 1px solid #8883}
.statebridge td.wraps {white-space: pre-line}
.statebridge small {display: block; opacity: .7; font-size: 90%; white-space: pre-line}
</style>"""


def size(nbytes: int) -> str:
    """A number of bytes for a person to read, as in "1.5 GiB"."""
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}"


@dataclass(frozen=True)
class Table:
    """How a result is shown: a headline, rows under their columns, and remarks below. The first column holds names."""

    headline: str
    columns: Sequence[str] = ()
    rows: Sequence[Row] = ()
    remarks: Sequence[str] = ()

    def rich(self) -> "Group":
        """What the rich library prints to a terminal."""
        from rich import box, table
        from rich.console import Group, RenderableType
        from rich.text import Text

        parts: list[RenderableType] = [Text(printable(self.headline), "bold")]
        if self.rows:
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            grid.add_column(self.columns[0], overflow="fold")
            for column in self.columns[1:]:
                grid.add_column(column, overflow="fold", max_width=24)
            for row in self.rows:
                grid.add_row(*map(_TerminalCell, row))
            parts.append(grid)
        # A remark is left for the terminal to wrap, so that a name or an option in it can be copied whole.
        for remark in self.remarks:
            parts.append(Text(printable(remark), overflow="ignore", no_wrap=True))
        return Group(*parts)

    def text(self) -> str:
        """Plain text, 120 columns wide."""
        from rich.console import Console

        out = io.StringIO()
        console = Console(file=out, width=120, force_jupyter=False, color_system=None)
        console.print(self.rich(), crop=False)
        lines = out.getvalue().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def html(self) -> str:
        """HTML for a notebook."""
        headline = f"<b>{_escaped(self.headline)}</b>"
        remarks = "".join(f"<div>{_escaped(remark)}</div>" for remark in self.remarks)
        return f'<div class="{_CLASSES}">{_STYLE}{headline}{self._html_table()}{remarks}</div>'

    def _html_table(self) -> str:
        if not self.rows:
            return ""
        head = "".join(f"<th>{_escaped(column)}</th>" for column in self.columns)
        body = "".join(map(_html_row, self.rows))
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        if len(self.rows) > _MOST_OPEN_ROWS:
            return f"<details><summary>{len(self.rows)} rows</summary>{table}</details>"
        return table


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _html_row(row: Row) -> str:
    names, *others = row
    breakable = [re.sub(r"([./])", r"\1<wbr>", _escaped(name)) for name in names]
    cells = [f"<td class=wraps>{_html_lines(breakable)}</td>"]
    for cell in others:
        lines = [_escaped(line) for line in cell]
        cells.append(f"<td>{_html_lines(lines)}</td>")
    return f"<tr>{''.join(cells)}</tr>"


def _html_lines(lines: Sequence[str]) -> str:
    main, *lesser = lines
    return main + "".join(f"<small>{line}</small>" for line in lesser if line)


class _TerminalCell:
    """A cell for rich, whose lesser lines are dim."""

    def __init__(self, cell: Cell) -> None:
        self._lines = [printable(line) for line in cell if line]

    def __rich_measure__(self, console: "Console", options: "ConsoleOptions") -> "Measurement":
        from rich.measure import Measurement

        longest = max(map(len, self._lines), default=0)
        return Measurement(min(longest, 20), longest)

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> Iterator["Text"]:
        from rich.text import Text

        style = ""
        for line in self._lines:
            for piece in _wrapped(line, options.max_width):
                yield Text(piece.rstrip(), style, overflow="fold")
            style = "dim"


def _wrapped(line: str, width: int) -> list[str]:
    """A long name breaks after a dot or a slash, and goes on with an indent."""
    pieces = [""]
    for word in _WORD.findall(line):
        is_too_long = len(pieces[-1]) + len(word.rstrip()) > width
        if is_too_long and pieces[-1].strip():
            pieces.append("    ")
        pieces[-1] += word
    return pieces
