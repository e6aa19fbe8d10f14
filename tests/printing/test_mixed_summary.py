"""The printed summary of a mixed model."""

import transreg as tr


def test_summary_has_correlations_of_fixed_effects():
    """In a balanced design, two differences from one control share half of their variance."""
    model = tr.lmer("len ~ factor(dose) + (1 | supp)", tr.datasets.load("ToothGrowth"))
    heading, first, second = str(tr.summary(model)).partition("Correlation of Fixed Effects:")[2].split("\n")[1:4]
    assert heading.split() == ["(Intercept)", "factor(dose)1"]
    assert second.split() == ["factor(dose)2", first.split()[1], "0.500"]
