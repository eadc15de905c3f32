"""A table of text, and its forms in a terminal, Markdown and LaTeX. Users' text stays text.

tabulate would leave us the escaping, which is most of this file, and rich is far slower.
"""

import re
from dataclasses import dataclass

from fedquad_flwr import terminal

LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # `\\` would take them as its own
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    labels: int = 1  # the leading columns that hold names; numbers follow
    footer: int = 0  # how many of the last rows are set apart, such as the untrained network's
    context: str = ""  # the settings that all its rows share


def printable(text: object) -> str:
    """On one line, without the control characters that a terminal obeys and XML forbids."""
    return terminal.printable(re.sub("[\t\n\ufffe\uffff]", " ", str(text)))


def as_text(table: Table) -> str:
    from rich.cells import cell_len  # a run's page, which should be quick, doesn't need it

    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < table.labels else gap + cell

    lines = ["   ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]
    parts = [printable(table.title), printable(table.context), *lines, printable(table.note)]
    return "\n".join(filter(None, parts)) + "\n"


def as_markdown(table: Table) -> str:
    rule = ["---" if column < table.labels else "---:" for column in range(len(table.header))]
    rows = [[_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
    title, context, note = map(_markdown, (table.title, table.context, table.note))
    return "\n\n".join(filter(None, [f"## {title}", context, "\n".join(lines), note])) + "\n"


def as_latex(table: Table) -> str:
    """Needs the booktabs package."""
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (table.header, *table.rows))
    if table.footer:
        rows.insert(len(rows) - table.footer, r"\midrule")
    caption = ". ".join(filter(None, [table.title, table.context, table.note]))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    return "\n".join(
        [
            r"\begin{table}[ht]\centering\small",
            rf"\caption{{{_latex(caption)}}}",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and names are full of them.
    escaped = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(text: str) -> str:
    return printable(text).translate(LATEX)
