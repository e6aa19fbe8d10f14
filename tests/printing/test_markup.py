"""Users' text stays text in HTML and Markdown."""

from xml.etree import ElementTree

import pytest

from transreg.printing import (
    Grid,
    GridColumn,
    Lines,
    NamedVector,
    build_coefficient_blocks,
    render_html,
    render_markdown,
    render_text,
)

ESCAPED = {
    "poly(x, 2)1": "poly(x, 2)1",
    "a*b*c": r"a\*b\*c",
    "_a_": r"\_a\_",
    "Pr(>|t|)": r"Pr(&gt;\|t\|)",
    "`a b`": r"\`a b\`",
    "<b>x</b>": "&lt;b&gt;x&lt;/b&gt;",
    "&amp;": "&amp;amp;",
    "![a](b)": r"!\[a\](b)",
    "~~a~~": r"\~\~a\~\~",
    "$a$": r"\$a\$",
    "a\\|b": r"a\\\|b",
    "https://example.org": r"https\://example.org",
    'g == "a"': 'g == "a"',
}


@pytest.mark.parametrize("text", ESCAPED)
def test_html_escapes_text_in_every_block(text):
    blocks = [Lines((text,)), Grid((text,), (GridColumn(text, (text,)),), legend=text), NamedVector((text,), (text,))]
    root = ElementTree.fromstring(render_html(blocks))
    assert {element.tag for element in root.iter()} == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert [piece for piece in root.itertext() if piece.strip()] == [text] * 7


@pytest.mark.parametrize(("text", "escaped"), ESCAPED.items())
def test_markdown_escapes_text_everywhere(text, escaped):
    assert render_markdown([Lines((text,))]) == escaped
    header, _, row = render_markdown([Grid((text,), (GridColumn(text, (text,)),))]).splitlines()
    assert [cell.strip() for cell in row[1:-1].split(" | ")] == [escaped, escaped]
    assert escaped in header


@pytest.mark.parametrize(
    ("line", "escaped"),
    [("# a", r"\# a"), ("- a", r"\- a"), ("---", r"\---"), ("1. a", r"1\. a"), ("1.5 a", "1.5 a"), ("    a", "a")],
)
def test_markdown_escapes_block_syntax_at_line_start(line, escaped):
    assert render_markdown([Lines(("first", line))]) == f"first  \n{escaped}"


def test_markdown_replaces_line_break_in_label_with_space():
    assert render_markdown([Grid(("a\nb",), (GridColumn("n", ("1",)),))]).splitlines()[2:] == ["| a b |   1 |"]


def test_markdown_renders_legend_as_paragraph_after_table():
    table, legend = render_markdown(build_coefficient_blocks(["x"], [[2, 0.5, 4, 0.002]])).split("\n\n")
    assert table.splitlines()[2] == r"| x   |      2.0 |        0.5 |       4 |         0.002 | \*\* |"
    assert legend.startswith(r"Signif. codes: 0 '\*\*\*' 0.001")


@pytest.mark.parametrize("render", [render_html, render_markdown, render_text])
@pytest.mark.parametrize("character", ["\x00", "\x07", "\x0c", "\x1b", "\x7f", "\x9b", "\ud800", "\uffff"], ids=ascii)
def test_control_characters_are_escaped_in_every_block(render, character):
    text = f"a{character}b"
    output = render([Lines((text,)), Grid((text,), (GridColumn(text, (text,)),)), NamedVector((text,), (text,))])
    assert output.replace("\n", "").isprintable()


def test_html_shows_control_character_as_r_escape_sequence():
    root = ElementTree.fromstring(render_html([Grid(("a\x1bb",), (GridColumn("n", ("1",)),))]))
    assert r"a\033b" in root.itertext()
