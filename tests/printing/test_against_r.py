"""Numbers and tables beside R's own output, recorded by tests/fixtures/printing.R."""

import json
from pathlib import Path

import numpy as np
import pytest

from transreg import printing

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "printing.json").read_text(encoding="utf-8"))


def parse_hex_floats(texts):
    return np.array([float.fromhex(text) for text in texts])


@pytest.mark.parametrize("case", RECORDED["vectors"])
def test_number_formats_match_r(case):
    values, digits = parse_hex_floats(case["x"]), case["digits"]
    assert printing.format_numbers(values, digits) == case["format"]
    assert [printing.as_character(x) for x in values] == case["as_character"]
    assert [printing.format_general(x, digits) for x in values] == case["general"]


@pytest.mark.parametrize("case", RECORDED["vectors"])
def test_rounding_matches_r(case):
    values, digits = parse_hex_floats(case["x"]), case["digits"]
    results = {
        "signif": [printing.round_significant(x, digits) for x in values],
        "round": [printing.round_decimals(x, digits) for x in values],
        "zapsmall": printing.round_to_largest(values, digits),
    }
    for name, result in results.items():
        # Powers of ten beyond 1e22 are inexact, so the last bits depend on how they are computed.
        np.testing.assert_allclose(result, parse_hex_floats(case[name]), rtol=1e-15, err_msg=name)


@pytest.mark.parametrize("case", RECORDED["p_values"])
def test_p_value_format_matches_r(case):
    assert printing.format_pvalues(parse_hex_floats(case["p"]), case["digits"]) == case["text"]


@pytest.mark.parametrize("case", RECORDED["tables"])
def test_anova_layout_matches_r(case):
    columns = {header: parse_hex_floats(column) for header, column in case["columns"].items()}
    assert str(printing.AnovaTable(tuple(case["heading"]), tuple(case["rows"]), columns)) == case["text"]


@pytest.mark.parametrize("case", RECORDED["models"])
def test_model_layout_matches_r(case):
    blocks = printing.build_model_blocks("lm()", case["names"], parse_hex_floats(case["coefficients"])[::4])
    assert printing.render_text(blocks) == case["model"]


@pytest.mark.parametrize("case", RECORDED["models"])
def test_summary_layout_matches_r(case):
    coefficients = parse_hex_floats(case["coefficients"]).reshape(-1, 4)
    sigma, r_squared, adj_r_squared = parse_hex_floats(case["fit"])
    *f_statistic, f_p_value = parse_hex_floats(case["f"] or ["nan"])
    blocks = printing.build_summary_blocks(
        call="lm()",
        residuals=parse_hex_floats(case["residuals"]),
        coefficients=coefficients,
        aliased=np.isnan(coefficients[:, 0]),
        sigma=sigma,
        r_squared=r_squared,
        adj_r_squared=adj_r_squared,
        f_statistic=tuple(f_statistic) or None,
        f_p_value=f_p_value,
        **{name: case[name] for name in ("residual_labels", "weighted", "names", "df_residual", "omitted")},
    )
    assert printing.render_text(blocks) == case["summary"]
