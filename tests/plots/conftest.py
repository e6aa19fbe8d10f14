import numpy as np
import pandas as pd
import pytest


class FigureInspector:
    """Reads the contents of a figure, by the `gid` of its artists."""

    @staticmethod
    def get_artists(axes, gid):
        return [artist for artist in axes.get_children() if artist.get_gid() == gid]

    def get_lines(self, axes, gid):
        return [line.get_xydata().T for line in self.get_artists(axes, gid)]

    def get_line(self, axes, gid):
        (line,) = self.get_lines(axes, gid)
        return line

    def get_texts(self, axes, gid):
        return [text.get_text() for text in self.get_artists(axes, gid)]

    def get_curve(self, axes, x, series=0):
        """Return the fit and the lower and upper band at `x`, whose values must be on the curve's grid."""
        grid, fit = self.get_lines(axes, "fit")[series]
        vertices = np.concatenate([path.vertices for path in self.get_artists(axes, "band")[series].get_paths()])
        bounds = [vertices[vertices[:, 0] == value, 1] for value in x]
        return np.array([np.interp(x, grid, fit), [bound.min() for bound in bounds], [bound.max() for bound in bounds]])

    @staticmethod
    def get_legend(axes):
        return [text.get_text() for text in axes.get_legend().get_texts()]

    @staticmethod
    def get_ticks(axes):
        return [text.get_text() for text in axes.get_xticklabels()]

    @staticmethod
    def get_notes(figure):
        return " ".join(figure.get_supxlabel().split())


@pytest.fixture
def inspector():
    return FigureInspector()


@pytest.fixture
def special_names():
    """A frame whose names contain mathtext, HTML, CJK characters and leading underscores."""
    rng = np.random.default_rng(2)
    levels = np.resize(["_low", "$x^$", "<script>a()</script>", "東京"], 40)
    columns = {"<i>$y_$": rng.lognormal(size=40), "速度 $^$": rng.uniform(size=40), "_g": levels}
    return pd.DataFrame(columns, index=[f"<b>$r{row}^$" for row in range(40)])
