"""The plotting verbs, which validate their arguments. matplotlib is imported on the first call."""

from collections.abc import Iterable, Mapping, Sequence

lazy from matplotlib.figure import Figure

from transreg.choose.boxcox import PowerEstimate
from transreg.choose.compare import resolve_common_scales
from transreg.columns import Matrix
from transreg.effects.contrasts import Estimates
from transreg.effects.means import Means
from transreg.errors import TransregError, check_choice, format_list, import_optional
from transreg.inference.coefficient_rows import Selection, as_list
from transreg.inference.modelsummary import modelsummary
from transreg.inference.tidy import check_boolean
from transreg.linalg.distributions import check_level
from transreg.matrix.design import INTERCEPT
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.model import FittedModel, check_model
from transreg.models.random_effects import RandomEffects
from transreg.models.response_inversion import SCALES
from transreg.printing.labels import Labels, check_labels
from transreg.public import public
from transreg.reference_grid.grid import get_grid_design, parse_predictor_mapping, parse_value, uses_column
from transreg.reference_grid.predictor_summaries import resolve_predictor_name
from transreg.resampling.validate import Validation
lazy from transreg.plots import curves, effects, estimates, means, residuals, transform_plots
lazy from transreg.plots.figure import Presentation
lazy from transreg.plots.random_effects import draw_random_effects
lazy from transreg.plots.validation import draw_validation

_MAX_PANELS = 50


@public
def plot(
    what: FittedModel | PowerEstimate | Means | Estimates | RandomEffects | Validation,
    *others: FittedModel,
    x: str | None = None,
    interval: str | None = "confidence",
    level: float = 0.95,
    at: Mapping[str, object] | None = None,
    points: bool = True,
    vcov: object = None,
    cluster: object = None,
    labels: Labels | None = None,
    title: str | None = None,
    ax: object = None,
) -> Figure:
    """A model's four diagnostics, the fits of models against `x`, or a result that can be plotted.

    Those results are of `boxcox`, `emmeans`, `emtrends`, `contrast`, `avg_predictions`, `avg_comparisons`,
    `delta_method`, `ranef` and `validate`.

    Fits are drawn over the data in the response's own units, with a "confidence" or "prediction" band. The other
    predictors are held at their medians or commonest groups, unless `at` sets them, and the rows are adjusted to match.
    A notebook shows the figure by itself; in a script, call its `.show()` or `.savefig(path)`. Every plot takes
    `labels` for the variables, a `title`, and `ax`, matplotlib axes to draw into.

    >>> from transreg import datasets, lm
    >>> cars = datasets.load("cars")
    >>> [axes.get_title() for axes in plot(lm("dist ~ speed", cars)).axes]
    ['Residuals vs fitted', 'Normal Q-Q', 'Scale-location', 'Residuals vs leverage']
    >>> line, power = lm("dist ~ speed", cars), lm("log(dist) ~ log(speed)", cars)
    >>> plot(line, power, x="speed", labels={"dist": "distance (ft)"}).axes[0].get_ylabel()
    'distance (ft)'
    """
    require_matplotlib("plot")
    check_choice("interval", interval, (None, "confidence", "prediction"))
    check_choice("points", points, (True, False))
    check_level(level)
    is_default_plot = not others and x is None
    has_curve_options = (interval, level, points) != ("confidence", 0.95, True) or any(
        value is not None for value in (at, vcov, cluster)
    )
    if isinstance(what, RandomEffects):
        if not is_default_plot or (interval, points, at, vcov, cluster) != ("confidence", True, None, None, None):
            raise TransregError("a plot of random effects takes no other arguments than level, labels, title and ax.")
        names = [name for group, frame in what.items() for name in (group, *frame.columns)]
        return draw_random_effects(what, level, _build_presentation(names, labels, title, ax))
    if isinstance(what, PowerEstimate | Means | Estimates | Validation):
        if not is_default_plot or has_curve_options:
            raise TransregError(
                "this plot takes no other arguments than labels, title and ax. Pass others to the call that made the "
                "result."
            )
        if isinstance(what, Validation):
            return draw_validation(what, _build_presentation([what.response_name], labels, title, ax))
        if isinstance(what, Estimates):
            return estimates.draw_estimates(what, _build_presentation((), labels, title, ax))
        if isinstance(what, Means):
            return means.draw_means(what, _build_presentation(what.description.input_names, labels, title, ax))
        return transform_plots.draw_profile(what, _parse_presentation([what.model], labels, title, ax))
    if isinstance(what, list | tuple):
        raise TransregError("plot takes the models themselves. For a list, write plot(*models, x=...).")
    if others and isinstance(others[-1], str):
        raise TransregError(f"name the predictor by keyword, as in plot(m, x={others[-1]!r:.60}).")
    models = what, *others
    presentation = _parse_presentation(models, labels, title, ax)
    if is_default_plot and has_curve_options:
        raise TransregError(
            "interval, level, at, points, vcov and cluster are for a plot of the fit. "
            'Name its predictor, as in x="speed".'
        )
    if is_default_plot:
        return residuals.draw_diagnostics(what, presentation)
    if interval == "prediction" and any(model.design.weights for model in models):
        raise TransregError(
            'after a weighted fit, a prediction band depends on each new row\'s weight. Use interval="confidence".'
        )
    name = _resolve_x_predictor(models, x)
    resolve_common_scales(models)
    options = curves.CurveOptions(interval, level, _parse_fixed_values(models, at), points, True, vcov, cluster)
    return curves.draw_fits(models, name, options, presentation)


@public
def plot_residuals(
    model: FittedModel,
    variables: str | Sequence[str] | None = None,
    *,
    labels: Labels | None = None,
    title: str | None = None,
    ax: object = None,
) -> Figure:
    """The residuals against each predictor, or those named, with a smoother. A bend there is one that the model missed.

    >>> from transreg import datasets, lm
    >>> [axes.get_xlabel() for axes in plot_residuals(lm("hwy ~ log(displ) + drv", datasets.load("mpg"))).axes]
    ['displ', 'drv']
    """
    require_matplotlib("plot_residuals")
    presentation = _parse_presentation([model], labels, title, ax)
    return residuals.draw_residuals_by_predictor(model, *_select_panel_predictors(model, variables), presentation)


@public
def plot_effects(
    model: FittedModel,
    variables: str | Sequence[str] | None = None,
    *,
    ref: object = None,
    scale: str = "model",
    level: float = 0.95,
    at: Mapping[str, object] | None = None,
    points: bool = True,
    vcov: object = None,
    cluster: object = None,
    labels: Labels | None = None,
    title: str | None = None,
    ax: object = None,
) -> Figure:
    """For each predictor, or those named: the fit from all its terms together, a confidence band and partial residuals.

    The others are held at their medians or commonest groups, unless `at` sets them. An interaction gets a curve for
    each group or quartile of the other variable. `scale="original"` draws it all in the response's own units. The
    panels share their limits, and `points=False` omits the partial residuals. `ref`, a value of the one variable named,
    draws the differences from that value, which are ratios under a log or logit.

    >>> from transreg import datasets, lm
    >>> m = lm("log(hwy) ~ (displ + I(displ^2)) * drv", datasets.load("mpg"))
    >>> [(axes.get_xlabel(), axes.get_ylabel()) for axes in plot_effects(m, scale="original").axes]
    [('displ', 'hwy'), ('drv', 'hwy')]
    """
    require_matplotlib("plot_effects")
    presentation = _parse_presentation([model], labels, title, ax)
    names, notes = _select_panel_predictors(model, variables)
    if variables is None:  # an offset has no estimate
        names = [name for name in names if any(uses_column(item, name) for item in model.design.variables)] or names
    if ref is not None and len(names) > 1:
        raise TransregError(f"ref is a value of one variable. Name it, as in plot_effects(m, {names[0]!r}, ref=...).")
    check_choice("scale", scale, SCALES)
    check_choice("points", points, (True, False))
    check_level(level)
    if scale == "original":
        model.get_original_scale()  # raises if the left side is not invertible
    options = curves.CurveOptions(
        "confidence", level, _parse_fixed_values([model], at), points, scale == "original", vcov, cluster
    )
    if ref is not None:
        return effects.draw_relative_effect(model, names[0], parse_value(model, names[0], ref), options, presentation)
    return effects.draw_effects(model, names, options, presentation, notes)


@public
def plot_coefs(
    *models: FittedModel,
    names: Sequence[str] | None = None,
    keep: Selection = None,
    drop: Selection = None,
    exponentiate: bool = False,
    level: float = 0.95,
    method: str | None = None,
    vcov: object = None,
    cluster: object = None,
    labels: Labels | None = None,
    title: str | None = None,
    ax: object = None,
) -> Figure:
    """Draw the coefficients of `models` with their intervals. The arguments are those of `modelsummary`.

    The intercept is drawn only if `keep` names it. The terms of `i()` lie along their variable, with the reference
    level at no effect, as for an event study. `exponentiate` draws ratios on a log axis.

    >>> from transreg import datasets, lm
    >>> cars = datasets.load("mtcars")
    >>> (axes,) = plot_coefs(lm("mpg ~ wt", cars), lm("mpg ~ wt + am", cars)).axes
    >>> [label.get_text() for label in axes.get_yticklabels()]
    ['wt', 'am']
    """
    require_matplotlib("plot_coefs")
    if not models:
        raise TransregError("plot_coefs needs at least one model, as in plot_coefs(m1, m2).")
    presentation = _parse_presentation(models, labels, title, ax)
    check_boolean("exponentiate", exponentiate)
    if keep is None and any(INTERCEPT in model.design.names for model in models):
        drop = [INTERCEPT, *as_list(drop)]
    table = modelsummary(
        *models,
        names=names,
        keep=keep,
        drop=drop,
        labels={name: name for model in models for name in model.design.inputs} | dict(presentation.labels),
        stats=(),
        exponentiate=exponentiate,
        conf_int=True,
        method=method,
        level=level,
        vcov=vcov,
        cluster=cluster,
    )
    return estimates.draw_coefficients(models, table, presentation)


@public
def plot_basis(
    model: FittedModel, variable: str, *, labels: Labels | None = None, title: str | None = None, ax: object = None
) -> Figure:
    """The columns that the formula makes of one predictor, over its range, with any knots.

    >>> from transreg import datasets, lm
    >>> (axes,) = plot_basis(lm("hwy ~ ns(displ, 3)", datasets.load("mpg")), "displ").axes
    >>> [text.get_text() for text in axes.get_legend().get_texts()]
    ['ns(displ, 3)1', 'ns(displ, 3)2', 'ns(displ, 3)3']
    """
    require_matplotlib("plot_basis")
    presentation = _parse_presentation([model], labels, title, ax)
    return transform_plots.draw_basis(model, resolve_predictor_name(model.design, variable), presentation)


def _parse_presentation(models: Sequence[FittedModel], labels: object, title: object, ax: object) -> Presentation:
    for model in models:
        check_model(model)
    return _build_presentation((name for model in models for name in model.design.inputs), labels, title, ax)


def _build_presentation(input_names: Iterable[str], labels: object, title: object, ax: object) -> Presentation:
    if not isinstance(title, str | None):
        raise TransregError(f"title must be text, not {title!r:.60}.")
    return Presentation(title, check_labels(labels, input_names), ax)


def require_matplotlib(verb: str) -> None:
    import_optional("matplotlib.figure", "plots", verb)


def list_plottable_predictors(model: FittedModel) -> list[str]:
    """Return the input columns of the right side, excluding matrices and an attached offset."""
    inputs = get_grid_design(model).inputs
    return [
        name
        for name, prototype in inputs.items()
        if name != ARRAY_ARGUMENT_COLUMNS["offset"] and not isinstance(prototype, Matrix)
    ]


def _select_panel_predictors(model: FittedModel, variables: object) -> tuple[list[str], list[str]]:
    """Return the predictors to plot, and footnotes for any that are omitted."""
    if variables is not None:
        requested = [variables] if isinstance(variables, str) or not hasattr(variables, "__iter__") else list(variables)
        if not requested:
            raise TransregError("variables is empty. Name some predictors, or leave it out to draw them all.")
        return list(dict.fromkeys(resolve_predictor_name(model.design, name) for name in requested)), []
    names = list_plottable_predictors(model)
    matrices = [name for name, prototype in get_grid_design(model).inputs.items() if isinstance(prototype, Matrix)]
    if not names:
        advice = f"Put the columns of {matrices[0]} in the data separately." if matrices else "Try plot(m)."
        raise TransregError(f"the model has no predictor to draw against. {advice}")
    notes = [f"Not shown: the matrix {name}." for name in matrices]
    if len(names) > _MAX_PANELS:
        notes.append(f"These are the first {_MAX_PANELS} of {len(names):,} predictors.")
    return names[:_MAX_PANELS], notes


def _resolve_x_predictor(models: Sequence[FittedModel], x: object) -> str:
    if x is None:
        names = list(dict.fromkeys(name for model in models for name in list_plottable_predictors(model)))
        if len(names) == 1:
            return names[0]
        raise TransregError(
            f"specify which of {format_list(names)} to draw the fits against, as in x={names[0]!r}."
            if names
            else "the models have no predictor to draw the fits against."
        )
    return resolve_predictor_name(_find_model_with_predictor(models, x).design, x)


def _find_model_with_predictor(models: Sequence[FittedModel], name: object) -> FittedModel:
    """Return a model that has predictor `name`, or else the one with the most predictors, for the error message."""
    spellings = {name, name.strip("`")} if isinstance(name, str) else set()
    return max(
        models,
        key=lambda model: (
            bool(spellings.intersection(list_plottable_predictors(model))),
            len(list_plottable_predictors(model)),
        ),
    )


def _parse_fixed_values(models: Sequence[FittedModel], at: object) -> dict[str, object]:
    if not isinstance(at, Mapping):
        return parse_predictor_mapping(models[0].design, "at", at)
    return {
        resolve_predictor_name(_find_model_with_predictor(models, name).design, name): value
        for name, value in at.items()
    }
