"""A headline, a table and remarks, as terminal text or HTML. Names from files are only ever text here."""

import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.text import printable

_STYLE = """<style>
.statebridge table {border-collapse: collapse; margin: .5em 0; font-size: 90%; table-layout: auto}
.statebridge th, .statebridge td {text-align: left !important; padding: .25em .8em; vertical-align: top}
.statebridge td {font-family: monospace; white-space: pre; border-top: 1px solid #8883}
.statebridge td.wraps {white-space: pre-line}
.statebridge small {display: block; opacity: .7; font-size: 90%; white-space: pre-line}
</style>"""


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes} B"


Cell = Sequence[str]  # a main line, then lesser ones


class _Lines:
    """A cell for rich. Long names break after a dot or a slash, and go on with an indent."""

    def __init__(self, lines: Cell) -> None:
        self._lines = lines

    def __rich_measure__(self, console: Any, options: Any) -> Any:
        from rich.measure import Measurement

        longest = max(map(len, self._lines), default=0)
        return Measurement(min(longest, 20), longest)

    def __rich_console__(self, console: Any, options: Any) -> Any:
        from rich.text import Text

        for number, line in enumerate(self._lines):
            rows = [""]
            for word in re.findall(r"\s*(?:→ )?[^./ ]*[./ ]*", line):
                if rows[-1].strip() and len(rows[-1] + word.rstrip()) > options.max_width:
                    rows.append("    ")
                rows[-1] += word
            yield from (Text(row.rstrip(), "dim" if number else "", overflow="fold") for row in rows)


@dataclass(frozen=True)
class Sheet:
    headline: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    remarks: Sequence[str] = ()

    def rich(self) -> Any:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for number, column in enumerate(self.columns):
            table.add_column(column, overflow="fold", max_width=None if number == 0 else 24)
        for row in self.rows:
            table.add_row(*(_Lines([printable(line) for line in cell if line]) for cell in row))
        tables = [table] if self.rows else []
        # A remark is left for the terminal to wrap, so that a name or an option in it can be copied whole.
        remarks = [Text(printable(line), overflow="ignore", no_wrap=True) for line in self.remarks]
        return Group(Text(printable(self.headline), "bold"), *tables, *remarks)

    def text(self) -> str:
        from rich.console import Console

        out = io.StringIO()
        Console(file=out, width=120, force_jupyter=False, color_system=None).print(self.rich(), crop=False)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

    def html(self) -> str:
        def safe(text: str) -> str:
            return html.escape(printable(text))

        def cell(number: int, lines: Cell) -> str:
            first, *rest = (re.sub(r"([./])", r"\1<wbr>", safe(line)) if number == 0 else safe(line) for line in lines)
            lesser = "".join(f"<small>{line}</small>" for line in rest if line)
            return f"<td{' class=wraps' * (number == 0)}>{first}{lesser}</td>"

        head = "".join(f"<th>{safe(column)}</th>" for column in self.columns)
        body = "".join(f"<tr>{''.join(cell(*pair) for pair in enumerate(row))}</tr>" for row in self.rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if self.rows else ""
        if len(self.rows) > 30:
            table = f"<details><summary>{len(self.rows)} rows</summary>{table}</details>"
        remarks = "".join(f"<div>{safe(remark)}</div>" for remark in self.remarks)
        # The ignore classes keep MathJax from reading a key between two dollar signs as a formula.
        classes = "statebridge tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}">{_STYLE}<b>{safe(self.headline)}</b>{table}{remarks}</div>'
