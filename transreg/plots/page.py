"""The report's HTML: one file with embedded images and no script. All text is escaped here."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from transreg.printing.text import escape_control_characters
lazy from transreg.plots.figure import Plot, to_png

_DPI = 150
_SINGLE_PANEL_INCHES = 4.9, 3.3  # half of the page width, beside a finding's text
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light }
body { max-width: 60rem; margin: 0 auto; padding: 1rem 1rem 4rem; font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c }
h1 { margin-bottom: 0.3rem; font-size: 1.7rem; line-height: 1.25 }
h2 { margin: 2.4rem 0 0.4rem; padding-bottom: 0.2rem; border-bottom: 1px solid #ccc; font-size: 1.3rem }
h3 { margin: 1.6rem 0 0; font-size: 1.05rem }
h1, h3, p, dd, figcaption { overflow-wrap: anywhere }
p, ul { max-width: 48rem; margin: 0.6em 0 }
nav { display: flex; flex-wrap: wrap; gap: 0.2rem 1.1rem }
a { color: #00609a }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0.3rem 1.2rem }
dt, figcaption, .about { color: #555 }
dd { margin: 0 }
figure { margin: 0.8rem 0 1.2rem }
figcaption { max-width: 48rem; font-size: 0.82em }
img { display: block; max-width: 100%; height: auto }
.beside { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2rem }
.note { padding: 0.4rem 0.8rem; border-left: 3px solid #e69f00; background: #fdf6e7 }
table { font-size: 0.92em }
td, th { vertical-align: top }
th, td[style*="text-align:left"] { white-space: normal !important; min-width: 0 !important }
tbody th { font-weight: normal }
@media screen and (max-width: 44rem) {
  h1 { font-size: 1.35rem }
  .beside, dl { display: block }
  dd { margin-bottom: 0.5rem }
  table { display: block; overflow-x: auto; font-size: 0.78em }
}
@page { margin: 16mm }
@media print {
  body { padding: 0; font-size: 10pt }
  nav { display: none }
  h2, h3 { break-after: avoid }
  figure, table, tr, dl, .finding { break-inside: avoid }
  .transreg { overflow: visible !important }
  img { max-height: 125mm; object-fit: contain; object-position: left }
}
"""


class ReportSection(NamedTuple):
    anchor: str
    title: str
    body: str


def render_page(title: str, subtitle: str, sections: Sequence[ReportSection]) -> str:
    """Return the HTML document, with each control character replaced by its Python escape sequence."""
    lines = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{escape(title)}</h1>\n{render_paragraph(subtitle, 'about')}\n<nav>",
        *(f'<a href="#{section.anchor}">{escape(section.title)}</a>' for section in sections if len(sections) > 1),
        "</nav>",
        *(
            f'<section id="{section.anchor}">\n<h2>{escape(section.title)}</h2>\n{section.body}\n</section>'
            for section in sections
        ),
        "</body>\n</html>\n",
    )
    return escape_control_characters("\n".join(lines))


def render_paragraph(text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<p{attribute}>{escape(text)}</p>" if text else ""


def render_definition_list(pairs: Iterable[tuple[str, str]]) -> str:
    return "<dl>\n" + "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>\n" for name, text in pairs) + "</dl>"


def render_bullet_list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(text)}</li>' for text in items)}</ul>" if items else ""


def render_finding(heading: str, sentences: Iterable[str], figure_html: str, table_html: str = "") -> str:
    text = "\n".join(map(render_paragraph, sentences)) + table_html
    body = f'<div class="beside"><div>{text}</div><div>{figure_html}</div></div>' if figure_html else text
    return f'<div class="finding"><h3>{escape(heading)}</h3>\n{body}</div>'


def render_figure(figure: Plot, caption: str, captioned: bool = True) -> str:
    """Return `figure` as an embedded PNG. Its footnote moves to the caption, which is legible at any page width."""
    figure.supxlabel("").set_in_layout(False)
    figure.suptitle("").set_in_layout(False)
    if len(figure.axes) == 1:
        figure.set_size_inches(_SINGLE_PANEL_INCHES[0], _SINGLE_PANEL_INCHES[1] + figure.extra_height)
    data = base64.b64encode(to_png(figure, _DPI)).decode()
    width, height = (round(96 * inches) for inches in figure.get_size_inches())
    image = f'<img alt="{escape(caption)}" width="{width}" height="{height}" src="data:image/png;base64,{data}">'
    text = f"{caption} {figure.notes}" if captioned else figure.notes
    return f"<figure>{image}<figcaption>{escape(text.strip())}</figcaption></figure>"
