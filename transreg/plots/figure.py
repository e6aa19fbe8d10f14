"""The figure that every plot returns. It is not registered with pyplot, and renders user text literally."""

import io
import math
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from transreg.errors import TransregError
from transreg.printing.labels import Labels, apply_labels

GREY = "#6b6b6b"

_MISSING_FONT_NOTE = "No installed font has some of the characters here. Install one that does, such as Noto."
# matplotlib ships this font, and warns of every glyph taken from it unless it is requested by name.
_PLACEHOLDER_FONT = "Last Resort High-Efficiency"
_TITLE_CHARACTERS_PER_INCH, _NOTE_CHARACTERS_PER_INCH = 10, 16
_NOTE_STYLE: dict[str, Any] = {"fontsize": "x-small", "color": GREY, "gid": "notes"}


class Plot(Figure):
    """A matplotlib figure that renders itself in a notebook, and opens a window with `show()`."""

    notes = ""  # the footnote, unwrapped
    extra_height = 0.0  # inches, for legends and slanted names

    def show(self, warn: bool = True) -> None:
        """Open a window, as `pyplot.show()` does."""
        from matplotlib import pyplot

        if not (self.canvas.manager and pyplot.fignum_exists(self.canvas.manager.num)):
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()
        if not pyplot.isinteractive():  # the window has been closed, or there was none
            pyplot.close(self)

    def _repr_png_(self) -> bytes:
        return to_png(self, 100)


def to_png(figure: Figure, dpi: int) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


class Presentation(NamedTuple):
    """The `title`, `labels` and `ax` arguments of a plotting verb."""

    title: str | None
    labels: Labels
    ax: object

    def get_label(self, expression: str) -> str:
        """Return `expression` with `labels` substituted for its column names."""
        return self.labels.get(expression) or apply_labels(expression, self.labels)


class Panels:
    """The axes of one plot: a nearly square grid in a new figure, or the caller's `ax`.

    `min_height` is in inches, for a figure with one row of panels.
    """

    def __init__(self, panel_count: int, presentation: Presentation, min_height: float = 0) -> None:
        self.presentation = presentation
        self.axes = (
            _create_axes(panel_count, min_height)
            if presentation.ax is None
            else _parse_axes_argument(presentation.ax, panel_count)
        )
        self._existing_texts = {(text, text.get_text()) for axes in self.axes for text in axes.findobj(Text)}

    def finalize_figure(self, title: str, notes: Iterable[str]) -> Figure:
        """Add `title` and `notes`, disable math parsing in the new text, and return the figure.

        The layout of a caller's figure is not changed.
        """
        first, requested_title = self.axes[0], self.presentation.title
        figure = first.get_figure(root=True)
        assert figure is not None
        if self.presentation.ax is None:
            width = figure.get_figwidth()
            added = [
                figure.suptitle(
                    wrap_text(
                        title if requested_title is None else requested_title,
                        int(width * _TITLE_CHARACTERS_PER_INCH),
                        2,
                    )
                )
            ]
            footnote = figure.supxlabel("", x=0.01, ha="left", **_NOTE_STYLE)
        else:
            lowest = min(self.axes, key=lambda axes: (round(axes.bbox.y0), axes.bbox.x0))
            width, note_coordinates = estimate_length_inches(lowest.xaxis), (lowest.transAxes, lowest.xaxis.label)
            added = (
                [first.set_title(wrap_text(requested_title, int(width * _TITLE_CHARACTERS_PER_INCH), 2))]
                if requested_title
                else []
            )
            for existing_note in [text for text in lowest.texts if text.get_gid() == "notes"]:
                notes = (" ".join(existing_note.get_text().split()), *notes)
                existing_note.remove()
            footnote = lowest.annotate("", (0, 0), (0, -4), note_coordinates, "offset points", va="top", **_NOTE_STYLE)
        footnote.set_text(note_text := " ".join(dict.fromkeys(filter(None, notes))))
        # Numeric tick labels are empty until they are drawn, so they keep the user's rcParams.
        candidates = [*added, footnote, *(text for axes in self.axes for text in axes.findobj(Text))]
        texts = [
            text
            for text in dict.fromkeys(candidates)
            if text.get_text() and (text, text.get_text()) not in self._existing_texts
        ]
        families, has_missing_glyphs = _find_fonts(frozenset("".join(text.get_text() for text in texts)) - {"\n"})
        footnote.set_text(
            wrap_text(
                f"{note_text} {_MISSING_FONT_NOTE if has_missing_glyphs else ''}".strip(),
                int(width * _NOTE_CHARACTERS_PER_INCH),
                12,
            )
        )
        for text in texts:
            text.set(parse_math=False, usetex=False, fontfamily=[*text.get_fontfamily(), *families])
        if isinstance(figure, Plot) and self.presentation.ax is None:
            figure.notes = note_text
            figure.extra_height = _measure_extra_height(figure) / figure.dpi
            figure.set_figheight(figure.get_figheight() + figure.extra_height)
        return figure


def _create_axes(count: int, min_height: float) -> list[Axes]:
    column_count = count if count <= 3 else min(math.ceil(math.sqrt(count)), 5)
    row_count = math.ceil(count / column_count)
    width, height = {1: (6.4, 3.9), 2: (4.2, 3.2)}.get(column_count, (3.3, 2.8 if count <= 9 else 2.2))
    figure = Plot((width * column_count, max(height, min_height - 0.7) * row_count + 0.7), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize="small")
    return panels


def _parse_axes_argument(ax: object, count: int) -> list[Axes]:
    panels = np.ravel(np.array(list(ax.values()) if isinstance(ax, Mapping) else ax, object)).tolist()
    if not all(isinstance(panel, Axes) for panel in panels):
        raise TransregError(f"ax must be matplotlib axes, as from pyplot.subplots(), not {ax!r:.60}.")
    if len(panels) < count:
        raise TransregError(f"this plot has {count} panels, so ax needs {count} axes, not {len(panels)}.")
    return panels[:count]  # type: ignore[no-any-return]


def estimate_length_inches(axis: Any) -> float:
    """Return the approximate length of `axis` after constrained layout, which reclaims about 15% from the margins."""
    box = axis.axes.bbox
    return float(1.15 * (box.width if axis.axis_name == "x" else box.height) / axis.figure.dpi)


def _measure_extra_height(figure: Figure) -> float:
    """Return the total height in pixels of the legends above the panels and the rotated tick labels below them."""
    max_heights: dict[tuple[int, str], float] = {}
    for axes in figure.axes:
        subplot, legend = axes.get_subplotspec(), axes.get_legend()
        assert subplot is not None
        above = [legend] if legend and legend.get_in_layout() else []
        below = [tick.label1 for tick in axes.xaxis.majorTicks if tick.label1.get_rotation()]
        for side, artists in (("above", above), ("below", below)):
            key = subplot.rowspan.start, side
            max_heights[key] = max(
                [max_heights.get(key, 0), *(artist.get_window_extent().height for artist in artists)]
            )
    return sum(max_heights.values())


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` as one printable line of at most `max_width`, elided in the middle to keep both ends."""
    text, max_width = _replace_unprintable(text), _count_fitting_characters(text, max_width)
    return text if len(text) <= max_width else f"{text[: max_width // 2]}…{text[-((max_width - 1) // 2) :]}"


def wrap_text(text: str, width: int, max_lines: int) -> str:
    return textwrap.fill(
        _replace_unprintable(text), _count_fitting_characters(text, width), max_lines=max_lines, placeholder=" …"
    )


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _count_fitting_characters(text: str, width: int) -> int:
    """Return how many characters of `text` fit in `width` Latin characters. East Asian wide ones count double."""
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return round(width / (1 + wide_count / len(text))) if wide_count else width


def _find_fonts(characters: frozenset[str]) -> tuple[Sequence[str], bool]:
    """Return fallback font families for `characters`, and whether any character has no glyph in any font."""
    default = font_manager.findfont(font_manager.FontProperties())
    return _find_fallback_fonts(frozenset(_find_missing_glyphs(default, characters)))


@lru_cache(maxsize=64)
def _find_fallback_fonts(missing: frozenset[str]) -> tuple[Sequence[str], bool]:
    families = []
    upright = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    # The "Last Resort" fonts have a box for every character, and matplotlib's maths fonts misuse their codes.
    names = {font.name for font in upright if not font.name.lstrip(".").startswith(("Last", "cm", "STIXNon"))}
    for name in sorted(names, key=lambda name: ("Sans" not in name, name)):
        if not missing:
            break
        try:
            still_missing = _find_missing_glyphs(
                font_manager.findfont(font_manager.FontProperties(family=[name])), missing
            )
        except OSError, RuntimeError:  # a font that FreeType cannot open
            continue
        if still_missing != missing:
            families.append(name)
            missing = still_missing
    if missing:
        families.append(_PLACEHOLDER_FONT)
    return families, bool(missing)


def _find_missing_glyphs(font: str, characters: frozenset[str]) -> frozenset[str]:
    face = font_manager.get_font(font)
    return frozenset(
        character for character in characters if character.isprintable() and not face.get_char_index(ord(character))
    )
