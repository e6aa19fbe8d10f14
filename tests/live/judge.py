"""Compares transreg with R on a case, and attributes any mismatch to a documented difference where one applies."""

import difflib
import operator
import re
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

import transreg as tr
from transreg.reference_grid.groups import list_grouping_expressions

AGREED, REFUSED, DISAGREED = "agreed", "agreed: both refuse to fit", "disagreed"
DOCUMENTED = "differed as documented"
NOISE = "agreed, but for digits that R itself changes when the data moves by 1e-13"

MATCHED_DIRECTLY, MATCHED_SAFE_EQUIVALENT = "as R gives it", "as R gives the safe equivalent"

_RANK_DIFFERENCE = "an ill-conditioned column is kept, and a truly collinear one is NaN"
_TERM_ORDER_DIFFERENCE = "no column is lost to term order"
_JITTERS = (1e-13, -1e-13, 7e-14, -7e-14, 3e-14, -3e-14)  # several, because rounding error can repeat by chance
_PERFECT_FIT_OUTPUTS = ("coefficients", "residuals", "new_fit")  # the outputs that are not rounding error
# The families and links whose log-likelihoods can have several maxima.
_NOT_CONCAVE = {("binomial", "cauchit"), ("Gamma", "identity"), ("gaussian", "log"), ("inverse.gaussian", "log")}
_PREDICTIONS = ("confidence", "prediction")

# Inputs that only transreg rejects: a substring of its error, and a predicate that confirms the cause in R's outputs.
_REFUSALS = {
    "an undefined value is an error": (
        "infinite or undefined",
        lambda r: "NaNs produced" in r["warnings"] or r.get("finite") is False,
    ),
    "a spline of a constant is an error": ("at least two distinct", lambda r: [None] in r["coefficients"]["values"]),
    "weights that are all zero are an error": ("all the weights are zero", lambda r: r.get("rank") == 0),
    "a function of other rows is an error": ("depends on the other rows", lambda r: True),
}


class ComparisonVerdict(NamedTuple):
    outcome: str
    differences: tuple[str, ...] = ()
    details: str = ""
    outputs: tuple[tuple[str, str], ...] = ()  # each output that was compared, and with what it agreed


def compare_with_r(case, oracle):
    """Return the verdict for an `lm` case."""
    actual, direct = observe(case), oracle.observe(case)
    if not (mismatches := find_mismatches(actual, direct)):
        return (
            ComparisonVerdict(REFUSED)
            if "error" in direct["coefficients"]
            else ComparisonVerdict(AGREED, outputs=_list_compared_outputs(actual, direct, {}))
        )
    safe, direct_mismatches = oracle.observe(case, careful=True), mismatches
    if message := actual["coefficients"].get("error"):
        return explain_refusal(message, direct if "error" in safe["coefficients"] else safe) or build_disagreement(
            mismatches
        )
    if "error" in safe["coefficients"]:
        return build_disagreement(find_mismatches(actual, safe))
    if has_extra_columns := len(actual["coefficients"]["labels"]) > len(safe["coefficients"]["labels"]):
        space = oracle.observe(case, careful=True, any_order=True)
        actual_space = np.where(np.isnan(_to_array(space)), np.nan, _to_array(actual["space"]))
        if problem := _format_mismatch(_to_numeric_output(actual_space), _to_numeric_output(_to_array(space)), 0):
            return build_disagreement({"space": problem})
    if has_extra_columns or _get_estimable_indices(actual) != _get_estimable_indices(safe):
        with raise_foreign_warnings():
            model = fit_case(case.formula, case)
        mismatches, reasons, outputs = compare_on_same_columns(model, case, oracle)
        if mismatches != {}:
            return build_disagreement(mismatches or {"columns": "R has no fit to them"})
        return ComparisonVerdict(DOCUMENTED, (_TERM_ORDER_DIFFERENCE,) * has_extra_columns + reasons, outputs=outputs)
    reasons = safe["notes"]
    if any(_format_mismatch(direct.get(part, {}), safe.get(part, {}), 0) for part in _PREDICTIONS) and not reasons:
        reasons.append("state is frozen at any depth")
    if safe["perfect"] and find_mismatches(actual, safe):
        actual = {part: actual[part] for part in _PERFECT_FIT_OUTPUTS}
        reasons.append("a perfect fit has no statistics made of noise")
    jittered = []
    while mismatches := find_mismatches(actual, safe, jittered):
        if len(jittered) == len(_JITTERS):
            return _explain_by_smaller_model(mismatches, case, oracle) or build_disagreement(mismatches)
        jittered.append(oracle.observe(case, careful=True, jitter=_JITTERS[len(jittered)]))
    return ComparisonVerdict(
        DOCUMENTED if reasons else NOISE,
        tuple(reasons),
        outputs=_list_compared_outputs(actual, safe, direct_mismatches),
    )


def _explain_by_smaller_model(mismatches, case, oracle):
    """Return the smaller model's verdict if only the nested comparison differs, because R gives it other columns."""
    if not mismatches.keys() <= {"nested", "printed_nested"} or case.smaller == case.formula:
        return None
    smaller_verdict = compare_with_r(
        replace(case, formula=case.smaller, options={**case.options, "contrasts": {}}), oracle
    )
    return smaller_verdict if {_TERM_ORDER_DIFFERENCE, _RANK_DIFFERENCE} & set(smaller_verdict.differences) else None


def explain_refusal(message, answer):
    """Return the verdict for a documented rejection that explains `message`, or None."""
    reasons = [
        name for name, (substring, is_confirmed) in _REFUSALS.items() if substring in message and is_confirmed(answer)
    ]
    return ComparisonVerdict(DOCUMENTED, (reasons[0],)) if reasons else None


def compare_on_same_columns(model, case, oracle):
    """Return the mismatches with R's fit to the same columns (None if no fit), documented differences, outputs."""
    with raise_foreign_warnings():
        actual, perturbed_variable = _observe_columns(model, case)
    labels, reasons, is_estimable = actual["coefficients"]["labels"], [], None

    def observe_r(jitter=0):
        return oracle.observe(
            case, careful=True, kept=is_estimable, jitter=jitter, labels=labels, moved=perturbed_variable
        )

    expected = observe_r()
    if "fit" not in expected:
        return None, (), ()
    concave = (case.options.get("family"), case.options.get("link")) not in _NOT_CONCAVE
    if not concave and expected["settled"] and tr.deviance(model) < _to_array(expected["fit"])[2, 0] - 1e-6:
        return {}, ("of several local maxima, transreg found a higher one",), ()
    if np.isinf(tr.coef(model)).any() or tr.nobs(model) < _to_array(expected["fit"])[0, 0]:
        actual, deviance = tr.deviance(model), _to_array(expected["fit"])[2, 0]  # R stops before the limiting fit
        mismatches = {} if actual <= deviance + 1e-7 * (1 + deviance) else {"deviance": f"{actual} against {deviance}"}
        if deviance - actual > 1e-4 * (1 + actual):
            return None, (), ()
        return (
            mismatches,
            ("a separated fit is the limiting one",),
            (("deviance at separation", MATCHED_SAFE_EQUIVALENT),),
        )
    if _get_estimable_indices(actual) != _get_estimable_indices(expected):
        is_estimable, reasons = tr.coef(model).notna().tolist(), [_RANK_DIFFERENCE]
        if "fit" not in (expected := observe_r()):
            return None, (), ()
    if expected["perfect"]:
        actual = {part: actual[part] for part in ("coefficients", "fitted")}
        reasons.append("a perfect fit has no statistics made of noise")
    elif not expected["settled"]:
        return None, (), ()
    jittered = []
    while (
        mismatches := find_mismatches(actual, expected, jittered, 1e-5 if "family" in case.options else 1e-7)
    ) and len(jittered) < 4:
        jittered.append(observe_r(_JITTERS[len(jittered)]))
    return mismatches, tuple(reasons), _list_compared_outputs(actual, expected, actual)


def _observe_columns(model, case):
    table, link = tr.tidy(model), case.options.get("family")
    is_untransformed = link or case.formula.startswith(("y ~", "y~"))
    perturbed_variable = (
        "x"
        if is_untransformed
        and "x" in model.design.prediction_design.inputs
        and not list_grouping_expressions(model.design, "x")
        else None
    )

    def extract_estimates(frame):
        return _to_numeric_output(getattr(frame, "to_frame", lambda: frame)()[["estimate", "std_error"]])

    def compute_predictions():
        predictions = tr.predict(model, case.new, se_fit=True)
        return _to_numeric_output(predictions[np.isfinite(predictions["fit"])])

    is_used = model.get_fitting_data().reduce(
        lambda f: [np.ones(f.size, bool) if f.weights is None else f.weights > 0], operator.add
    )
    parts = {
        "coefficients": lambda: _to_labelled_output(tr.coef(model)),
        "errors": lambda: _to_numeric_output(table["std_error"]),
        "fit": lambda: _to_numeric_output([tr.nobs(model), tr.df_residual(model), tr.deviance(model)]),
        "fitted": lambda: _to_numeric_output(tr.fitted(tr.update(model, na_action="omit"))[np.concatenate(is_used)]),
    }
    if not case.absorbed:
        parts["predicted"] = compute_predictions
    if is_untransformed and not case.absorbed and "weights" not in case.options:
        parts["average"] = lambda: extract_estimates(tr.avg_predictions(model))
        if perturbed_variable:
            parts["comparison"] = lambda: extract_estimates(
                tr.avg_comparisons(model, {"x": 0.01}).to_frame().query("variable == 'x'")
            )
    return {part: _capture_error(compute) for part, compute in parts.items()}, perturbed_variable


@contextmanager
def raise_foreign_warnings():
    """Ignore TransregWarning, and raise any other warning as an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", tr.TransregWarning)
        yield


def _list_compared_outputs(actual, expected, changed):
    compared = (part for part in actual if part in expected and "error" not in actual[part])
    return tuple((part, MATCHED_SAFE_EQUIVALENT if part in changed else MATCHED_DIRECTLY) for part in compared)


def observe(case):
    """Return transreg's outputs in the format of R's. Any exception but a TransregError propagates."""
    with raise_foreign_warnings():
        try:
            model = fit_case(case.formula, case)
        except tr.TransregError as error:
            return {"coefficients": {"error": str(error)}}
        table, rank = tr.summary(model), int(tr.coef(model).notna().sum())

        @cache
        def compare_nested():
            return tr.anova(fit_case(case.smaller, case), model)

        def compute_predictions(interval):
            return _to_numeric_output(tr.predict(model, case.new, interval=interval, level=case.level, se_fit=True))

        parts = {
            "coefficients": lambda: _to_labelled_output(tr.coef(model)),
            "residuals": lambda: _to_numeric_output(tr.residuals(model)),
            "measures": lambda: _to_numeric_output(
                [tr.nobs(model), tr.df_residual(model), table.sigma, table.r_squared, table.adj_r_squared]
            ),
            "likelihood": lambda: _to_numeric_output([tr.log_lik(model), tr.aic(model), tr.bic(model)]),
            "tests": lambda: _to_labelled_output(table.to_frame()),
            "intervals": lambda: _to_labelled_output(tr.confint(model, level=case.level)),
            "anova": lambda: _to_labelled_output(tr.anova(model).to_frame()),
            "nested": lambda: _to_numeric_output(compare_nested().to_frame()),
            "printed_model": lambda: {"text": str(model)},
            "printed_summary": lambda: {"text": str(table)},
            "printed_anova": lambda: {"text": str(tr.anova(model))},
            "printed_nested": lambda: {"text": str(compare_nested())},
            "confidence": lambda: compute_predictions("confidence"),
            "prediction": lambda: compute_predictions("prediction"),
            "new_fit": lambda: _to_numeric_output(tr.predict(model, case.new)),
            "space": lambda: _to_numeric_output([rank, *tr.residuals(model).dropna()]),
        }
        return {part: _capture_error(compute) for part, compute in parts.items()}


def find_mismatches(actual, expected, jittered=(), tolerance=1e-7):
    """Describe each output that differs. `jittered` has R's outputs on perturbed data, which bound the noise."""
    mismatches = {}
    for part in filter(expected.__contains__, actual):
        others = [answer.get(part, {}) for answer in jittered]
        if "text" in expected[part] and any(other != expected[part] for other in others):
            continue
        if problem := _format_mismatch(
            actual[part], expected[part], _compute_noise_tolerance(expected[part], others), tolerance
        ):
            mismatches[part] = problem
    return mismatches


def _format_mismatch(actual, expected, noise_tolerance, tolerance=1e-7):
    if actual.keys() != expected.keys():
        return f"transreg: {actual.get('error', 'an answer')}\nR: {expected.get('error', 'an answer')}"
    if "text" in actual:
        return "\n".join(
            difflib.unified_diff(
                _normalise_printed_lines(expected["text"]),
                _normalise_printed_lines(actual["text"]),
                "R",
                "transreg",
                n=0,
                lineterm="",
            )
        )
    if "values" not in actual:
        return ""
    if actual["labels"] != expected["labels"]:
        return f"transreg: {actual['labels']}\nR: {expected['labels']}"
    actual_values, expected_values = _to_array(actual), _to_array(expected)
    if actual_values.size or expected_values.size:
        if actual_values.shape != expected_values.shape:
            return f"transreg has the shape {actual_values.shape}, and R {expected_values.shape}"
        floor = (
            tolerance / 100 * np.nan_to_num(np.abs(expected_values)).max(axis=0) + noise_tolerance + sys.float_info.min
        )
        if (
            is_mismatch := ~(
                (np.abs(actual_values - expected_values) <= tolerance * np.abs(expected_values) + floor)
                | np.isnan(actual_values) & np.isnan(expected_values)
            )
        ).any():
            return (
                f"at {np.argwhere(is_mismatch)[:3].tolist()}, transreg: {actual_values[is_mismatch][:3].tolist()}, R: "
                f"{expected_values[is_mismatch][:3].tolist()}"
            )
    return ""


def _get_estimable_indices(answer):
    return set(np.flatnonzero(~np.isnan(_to_array(answer["coefficients"]))))


def _compute_noise_tolerance(answer, others):
    """Return ten times the largest deviation of each column of `answer` among `others`."""
    arrays = [_to_array(output) for output in (answer, *others) if "values" in output]
    deviations = [np.abs(array - arrays[0]) for array in arrays if array.shape == arrays[0].shape and array.size]
    return 10 * np.nan_to_num(deviations).max(axis=(0, 1)) if deviations else 0


def _to_array(answer):
    """Return the values of `answer` with NaN for all non-finite ones, which are null in R's JSON."""
    values = np.array(answer["values"], float)
    return np.where(np.isfinite(values), values, np.nan)


def _normalise_printed_lines(text):
    """Return the lines of `text` with formulas unwrapped, without the call and the attributes R prints for scale(y)."""
    text = re.sub(r'attr\(,"scaled:\w+"\)\n.*\n', "", text)
    text = re.sub(r"Call:\n.*?\n\n", "", text, flags=re.DOTALL)
    while (joined := re.sub(r"(?m)^(Model \d+: .*|Response: .*) \n {4,}(?!.*Df )", r"\1 ", text)) != text:
        text = joined
    return [line.rstrip() for line in text.strip().splitlines()]


def fit_case(formula, case):
    contrasts = {name: coding for name, coding in case.options.get("contrasts", {}).items() if formula == case.formula}
    formula += " | " + " + ".join(case.absorbed) if case.absorbed else ""
    options = {**case.options, "contrasts": contrasts}
    if "family" in options:
        return tr.glm(formula, case.data, bias_correction=False, **options)  # R's dummies are uncorrected
    return tr.lm(formula, case.data, **options)


def _capture_error(compute):
    try:
        return compute()
    except tr.TransregError as error:
        return {"error": str(error)}


def _to_numeric_output(values):
    array = np.asarray(values, float)
    return {"labels": [], "values": array[:, None] if array.ndim == 1 else array}


def _to_labelled_output(table):
    return {**_to_numeric_output(table), "labels": list(table.index)}


def build_disagreement(mismatches):
    return ComparisonVerdict(
        DISAGREED, (), "\n".join(f"[{part}] {problem}" for part, problem in list(mismatches.items())[:2])
    )
