"""The four diagnostic plots, drawn and written as a PNG."""

import io

import numpy as np
import pandas as pd
from harness import Case, Python, R
from tables import generate_factor

import transreg as tr

ROWS = 200_000


def generate_data():
    rng = np.random.default_rng(5)
    x = rng.uniform(1, 10, ROWS)
    return pd.DataFrame({"y": x + rng.standard_t(5, ROWS), "x": x, "g": generate_factor(rng, ROWS, 4, "g")})


def render_plot(model):
    figure = tr.plot(model)
    figure.savefig(io.BytesIO(), format="png", dpi=100)
    return figure


def get_labelled_rows(figure):
    """As R counts them."""
    return [int(text.get_text()) + 1 for text in figure.axes[0].texts]


CASES = [
    Case(
        "`plot`, 200,000 rows",
        2,
        generate_data,
        Python(render_plot, lambda rows: tr.lm("y ~ x + g", rows), get_labelled_rows),
        {
            "R": R(
                "{png(tempfile(), 840, 710); par(mfrow = c(2, 2)); plot(m); dev.off()}",
                "m <- lm(y ~ x + g, d)",
                "order(-abs(residuals(m)))[1:3]",
            )
        },
    )
]
