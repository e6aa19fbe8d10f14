"""Formulas as scikit-learn estimators. All learned state comes from the rows given to `fit`."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from transreg.columns import Floats
from transreg.errors import (
    DataError,
    TransregError,
    capture_warnings,
    check_choice,
    format_count,
    format_list,
    import_optional,
    warn,
)
from transreg.estimators.gam.fit import gam
from transreg.estimators.glm.fit import glm
from transreg.estimators.linear.fit import parse_name_mapping
from transreg.estimators.lm import lm
from transreg.formula import has_dot, parse_formula
from transreg.formula.ast import Name, list_variable_names
from transreg.models.model import FittedModel
from transreg.prediction.model_matrix import OUTPUTS, LearnedDesign, design
from transreg.prediction.predict import predict
from transreg.sources import Source, open_source
from transreg.sources.restore import has_same_values
from transreg.transforms.names import CONSTANTS
from transreg.transforms.smooths import has_smooth_term

import_optional("sklearn", "sklearn", "transreg.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d  # noqa: E402

__all__ = ["FormulaClassifier", "FormulaRegressor", "FormulaTransformer"]


class _FormulaEstimator(BaseEstimator):  # type: ignore[misc]
    """Finds columns by name. An array's columns are x0, x1 and so on, or the names that `fit` received."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _learn_columns(self, X: Any) -> Source:
        self.__dict__.pop("feature_names_in_", None)
        source = open_source(X if _is_named(X) else _name_columns_by_position(X))
        self.n_features_in_ = len(source.columns)
        if _is_named(X):
            self.feature_names_in_ = np.array(source.columns, object)
        return source

    def _check_names(self, names: Sequence[str]) -> None:
        """Check the feature `names` by scikit-learn's rule if the formula has a `.`.

        Otherwise it needs only those it uses.
        """
        fitted = list(self.feature_names_in_)
        if not has_dot(parse_formula(self.formula)):
            return
        unseen, missing = sorted({*names} - {*fitted}), sorted(self._get_required_columns() - {*names})
        if not missing and (sorted(names) != sorted(fitted) or list(names) == fitted):
            return
        lists = {"unseen at fit time": unseen, "seen at fit time, yet now missing": missing}
        lines = [
            f"Feature names {description}:\n" + "".join(f"- {x}\n" for x in group[:5])
            for description, group in lists.items()
            if group
        ]
        raise DataError(
            "The feature names should match those that were passed during fit.\n"
            + ("".join(lines) or "Feature names must be in the same order as they were in fit.\n")
        )

    def _prepare_new_data(self, X: Any) -> object:
        check_is_fitted(self)
        if hasattr(X, "columns") and _is_named(X):
            if hasattr(self, "feature_names_in_"):
                self._check_names(open_source(X).names)
            elif not self._get_required_columns() <= set(
                open_source(X).names
            ):  # fitted to an array, so positions are all it knows
                return self._name_columns_by_position(X)
        return X if _is_named(X) else self._name_columns_by_position(X)

    def _get_required_columns(self) -> set[str]:
        return set((self.design_ if hasattr(self, "design_") else self.model_).design.prediction_design.inputs)

    def _name_columns_by_position(self, X: Any) -> dict[str, Any]:
        columns = _name_columns_by_position(X)
        if len(columns) != self.n_features_in_:
            raise DataError(
                f"X has {len(columns)} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input."
            )
        return dict(zip(getattr(self, "feature_names_in_", columns), columns.values(), strict=True))


class FormulaTransformer(TransformerMixin, _FormulaEstimator):  # type: ignore[misc]
    """The columns of a one-sided formula, as `model_matrix` gives them. A row with a missing value is all NaN.

    `include_intercept=False` leaves out the column of ones and still codes factors by contrasts, which `- 1` does not.
    `output` is "numpy", "pandas" or "sparse".

    >>> centre = FormulaTransformer("~ I(x - mean(x)) + g").fit({"x": [1, 2, 6], "g": ["a", "b", "b"]})
    >>> centre.get_feature_names_out().tolist()
    ['(Intercept)', 'I(x - mean(x))', 'gb']
    >>> centre.transform({"x": [10], "g": ["a"]}).tolist()
    [[1.0, 7.0, 0.0]]
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        include_intercept: bool = True,
        output: str = "numpy",
        contrasts: Mapping[str, Any] | None = None,
        env: Mapping[str, object] | None = None,
    ) -> None:
        self.formula = formula
        self.include_intercept = include_intercept
        self.output = output
        self.contrasts = contrasts
        self.env = env

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn knots, centres, levels and all other state from X. `y` is not used."""
        check_choice("output", self.output, OUTPUTS)
        if parse_formula(self.formula).left is not None:
            raise TransregError(
                'FormulaTransformer takes a formula with no left side, such as "~ ns(x, 3)". '
                "To fit a response, use FormulaRegressor."
            )
        learned_design = design(
            self.formula, self._learn_columns(X).as_borrowed(), contrasts=self.contrasts, env=self.env
        )
        self.design_ = LearnedDesign(learned_design.design)  # without the rows
        return self

    def transform(self, X: Any) -> Any:
        """Return a row of the design matrix for each row of `X`."""
        rows = self._prepare_new_data(X)
        matrix = self.design_.matrix(rows, output=self.output)
        if self._get_first_column_index():
            matrix = matrix.iloc[:, 1:] if self.output == "pandas" else matrix[:, 1:]
        return np.asarray(matrix) if self.output == "numpy" else matrix

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Any:
        """Return R's name for each output column."""
        check_is_fitted(self)
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise DataError(f"input_features should have length equal to that of X, {self.n_features_in_}.")
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise DataError("input_features is not equal to feature_names_in_, the columns that fit was given.")
        return np.array(self.design_.names[self._get_first_column_index() :], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "design_")

    def _get_first_column_index(self) -> int:
        return int(self.design_.design.terms.intercept and not self.include_intercept)


class _FormulaModel(_FormulaEstimator):
    formula: str
    contrasts: Mapping[str, Any] | None
    env: Mapping[str, object] | None

    def _fit(self, X: Any, y: Any, sample_weight: Any, family: str | None, link: str | None) -> FittedModel:
        """Fit with `y` as the left side's variable.

        It shadows a column of `X` with that name, except a feature named y.
        """
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        formula, name = self.formula, self._get_response_name()
        source, target = self._learn_columns(X), _to_vector("y", y)
        if (
            name == "y"
            and name in source.columns
            and has_dot(parse_formula(formula))
            and not _has_same_column(source, name, target)
        ):
            if formula != "y ~ .":
                raise DataError("X has a feature named y, which . would leave out. Give the left side another name.")
            while name in source.names:
                name += "_"
            formula = f"{name} ~ ."
        data = source.attach_column(name, target)
        weights = sample_weight if sample_weight is None or np.isscalar(sample_weight) else np.asarray(sample_weight)
        options: dict[str, Any] = {"weights": weights, "contrasts": self.contrasts, "env": self.env}
        if has_smooth_term(formula):
            return gam(formula, data, family or "gaussian", link, **options)
        if family is None and link is None:
            return lm(formula, data, **options)  # type: ignore[no-any-return]
        return glm(formula, data, family or "gaussian", link, **options)  # type: ignore[no-any-return]

    def _check_untransformed_response(self) -> None:
        if not isinstance(parse_formula(self.formula).left, Name | None):
            raise TransregError('a glm predicts the mean of its left side, so that must be y itself, as in "y ~ x".')

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _get_response_name(self) -> str:
        formula = parse_formula(self.formula)
        if formula.left is None:
            raise TransregError(
                f'{type(self).__name__} needs a left side, as in "y ~ x". For columns alone, use FormulaTransformer.'
            )
        names, env = list_variable_names(formula.left), parse_name_mapping("env", self.env)
        variables = [name for name in names if name not in env and name not in CONSTANTS] or list(names)
        if len(variables) != 1:
            raise TransregError(
                f"the left side must have one variable, which stands for y, but has "
                f"{format_list(variables) or 'none'}. "
                "Compute y first, or pass constants in env."
            )
        if variables[0] in list_variable_names(formula.right):
            raise TransregError(
                f"{variables[0]} stands for y, which predict will not have, so it cannot be on both sides."
            )
        return variables[0]


class FormulaRegressor(RegressorMixin, _FormulaModel):  # type: ignore[misc]
    """`lm`, `glm` if a `family` is given or `gam` if the formula has a smooth, with predictions on the scale of y
    itself. The fit is `model_`.

    After a transformed left side, `target` says whether to predict the "median" of y or its "mean".

    >>> from transreg import datasets
    >>> cars = datasets.load("cars")
    >>> regressor = FormulaRegressor("log(dist) ~ log(speed)").fit(cars[["speed"]], cars["dist"])
    >>> regressor.predict({"speed": [21]}).round(1).tolist()
    [63.4]
    """

    def __init__(
        self,
        formula: str = "y ~ .",
        *,
        target: str = "median",
        family: str | None = None,
        link: str | None = None,
        contrasts: Mapping[str, Any] | None = None,
        env: Mapping[str, object] | None = None,
    ) -> None:
        self.formula = formula
        self.target = target
        self.family = family
        self.link = link
        self.contrasts = contrasts
        self.env = env

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit with `y` as the left side's variable."""
        check_choice("target", self.target, ("median", "mean", "smearing"))
        if self.family is not None or self.link is not None:
            self._check_untransformed_response()
        model = self._fit(X, y, sample_weight, self.family, self.link)
        model.get_original_scale()  # a left side that cannot be inverted must fail here, and not in predict
        self.model_ = model
        return self

    def predict(self, X: Any) -> Floats:
        """Return a prediction of y for each row of `X`, which is NaN where a required value is missing."""
        rows = self._prepare_new_data(X)
        return np.array(predict(self.model_, rows, scale="original", target=self.target), np.float64)


class FormulaClassifier(ClassifierMixin, _FormulaModel):  # type: ignore[misc]
    """A binomial `glm` for two classes, with no penalty. The fit is `model_`, and its success is `classes_[1]`.

    >>> from transreg import datasets
    >>> cars = datasets.load("mtcars")
    >>> classifier = FormulaClassifier("am ~ wt").fit(cars[["wt"]], cars["am"])
    >>> classifier.predict_proba({"wt": [3]}).round(3).tolist()
    [[0.508, 0.492]]
    """

    def __init__(
        self,
        formula: str = "y ~ .",
        *,
        link: str = "logit",
        contrasts: Mapping[str, Any] | None = None,
        env: Mapping[str, object] | None = None,
    ) -> None:
        self.formula = formula
        self.link = link
        self.contrasts = contrasts
        self.env = env

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit with `y`, which holds any two labels, as the left side's variable."""
        self._check_untransformed_response()
        if y is not None:
            check_classification_targets(labels := _to_vector("y", y))
            classes, y = np.unique(labels, return_inverse=True)
            if len(classes) != 2:
                count = f"{len(classes)} class{'' if len(classes) == 1 else 'es'}"
                raise DataError(f"Only binary classification is supported, and y has {count}.")
        with capture_warnings() as messages:
            self.model_ = self._fit(X, y, sample_weight, "binomial", self.link)
        for message in messages:
            if "is not a whole number of successes" not in message:  # sample weights need not be counts
                warn(message)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the class probabilities, of shape (rows, 2), which are NaN where a required value is missing."""
        rows = self._prepare_new_data(X)
        probability = np.array(predict(self.model_, rows, type="response"), np.float64)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> Any:
        """Return the more probable class for each row of `X`."""
        probability = self.predict_proba(X)[:, 1]
        if missing_count := int(np.isnan(probability).sum()):
            raise DataError(
                f"no class can be predicted for {format_count(missing_count, 'row')}, where a value is missing or the "
                "fit cannot determine it. Fill the values in, or use predict_proba, which gives NaN there."
            )
        return self.classes_[(probability > 0.5).astype(np.intp)]


def _has_same_column(source: Source, name: str, values: Any) -> bool:
    """Return whether the column `name` of `source` equals `values`."""
    combined = source.attach_column("(y)", values).select((name, "(y)"), persistent=False)
    return bool(
        combined.reduce(lambda block: has_same_values(block.columns[name], block.columns["(y)"]), operator.and_)
    )


def _is_named(X: Any) -> bool:
    if hasattr(X, "iloc"):  # as in scikit-learn, a frame's column numbers are not names
        return X.ndim == 2 and any(isinstance(name, str) for name in X.columns)
    return (isinstance(X, Mapping) and not sparse.issparse(X)) or hasattr(X, "collect_schema") or hasattr(X, "columns")


def _name_columns_by_position(X: Any) -> dict[str, Any]:
    if sparse.issparse(X):
        raise DataError("X is sparse, and a formula needs dense columns. Use X.toarray().")
    table: Any = X if hasattr(X, "iloc") else np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
    if table.ndim != 2:
        raise DataError(
            f"X must be a frame or an array of rows by columns, but has the shape {table.shape}. "
            "Reshape your data with X.reshape(-1, 1) if it is one column."
        )
    if not table.shape[1]:
        raise DataError(f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required.")
    return {f"x{j}": getattr(table, "iloc", table)[:, j] for j in range(table.shape[1])}


def _to_vector(name: str, values: Any) -> Any:
    """Return `values` as a one-dimensional array. Any index is ignored, as everywhere in scikit-learn."""
    array = np.asarray(values)
    if array.shape[1:] not in ((), (1,)) or not array.ndim:
        raise DataError(f"{name} should be a 1d array, but has the shape {array.shape}. Fit a model for each response.")
    return column_or_1d(array, warn=True) if array.ndim == 2 else array
