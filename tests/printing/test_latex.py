"""Users' text stays text in LaTeX, and decimal columns line up."""

import pytest

from transreg.printing import Grid, GridColumn, Lines, render_latex

ESCAPED = {
    r"\input{a}": r"\textbackslash{}input\{a\}",
    "5% & $a_b$ #": r"5\% \& \$a\_b\$ \#",
    "y ~ x^2": r"y $\sim$ x\textasciicircum{}2",
    "^^5c": r"\textasciicircum{}\textasciicircum{}5c",
    "Pr(>|t|)": r"Pr(\textgreater{}\textbar{}t\textbar{})",
    "[1, 2)": "{}[1, 2)",
    "*a": "{}*a",
    "a--b": "a-{}-b",
    "-1.5e-03": "$-$1.5e-03",
    "a\x00b": "a b",
}


@pytest.mark.parametrize(("text", "escaped"), ESCAPED.items())
def test_text_is_escaped_everywhere(text, escaped):
    page = render_latex([Lines((text,)), Grid((text,), (GridColumn(text, (text,)),), legend=text)])
    assert page.count(escaped) == 5


def test_decimal_column_overhangs_suffixes_and_pads_missing_decimals():
    grid = Grid(("a", "", "n"), (GridColumn("m", ("1.5**", "(0.25)", "1,200"), decimal=True),), rules=(2,))
    assert render_latex([grid]).splitlines()[4:8] == [
        r"a & 1.5\rlap{$^{**}$}\phantom{0} \\",
        r" & (0.25\rlap{)} \\",
        r"\midrule",
        r"n & 1,200\phantom{.00} \\",
    ]
