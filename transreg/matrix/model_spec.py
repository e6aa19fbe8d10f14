"""The specification of a model: every argument of a fit except the data."""

from collections.abc import Mapping, Sized
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from transreg.columns import Contrast
from transreg.formula import (
    parse_expression,
    parse_formula,
)
from transreg.formula.ast import Call, Name, get_children

ARRAY_ARGUMENT_COLUMNS = {role: f"({role})" for role in ("weights", "subset", "offset")}  # by argument
CLUSTER_COLUMN_PREFIX = "(cluster "  # prefixes the column name of each cluster array
RETAINED_COLUMN = "(retained)"  # NaN in the rows that a refit must omit


class NeweyWest(NamedTuple):
    """The covariance specification that `newey_west` returns."""

    time: str | None
    lag: int | None

    def __repr__(self) -> str:
        arguments = [] if self.time is None else [f'time = "{self.time}"']
        if self.lag is not None:
            arguments.append(f"lag = {self.lag}")
        return f"newey_west({', '.join(arguments)})"


@dataclass(frozen=True)
class ModelSpec:
    """Every argument of a fit except the data. Rows where a `required` expression is missing are also dropped."""

    formula: str
    weights: str | None = None
    subset: str | None = None
    offset: str | None = None
    na_action: str = "omit"
    contrasts: Mapping[str, Contrast] = field(default_factory=dict)
    env: Mapping[str, object] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    vcov: str | NeweyWest | None = None
    cluster: tuple[str, ...] = ()  # one expression per cluster dimension
    family: str | None = None  # None for a linear model
    link: str | None = None
    theta: float | None = None  # fixes the shape of the "negbin" family
    variance_power: float | None = None  # of the "tweedie" family
    bias_correction: bool = True  # of a binomial or negative binomial fit with absorbed factors
    has_ordinary_errors: bool = False  # vcov="iid" was given, so `interpret` does not choose the errors
    chosen_by: str | None = None  # "step" or "suggest", if the formula came from a search
    allows_smooths: bool = False  # whether the model is a gam
    knots: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # of a gam's smooths, by variable
    reml: bool | None = None  # None unless the model is mixed

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the entries of `env` that the expressions use, since `env` may be all of globals()."""
        return {**vars(self), "env": self._get_used_env()}

    def copy_env_vectors(self) -> ModelSpec:
        """Return a spec with a copy of each vector that it uses from `env`, so that mutation cannot change a refit."""
        used = self._get_used_env() if self.env else {}
        vectors = {
            name: copy(value) for name, value in used.items() if isinstance(value, Sized) and not callable(value)
        }
        return replace(self, env={**self.env, **vectors}) if vectors else self

    def _get_used_env(self) -> dict[str, object]:
        texts = (
            self.weights,
            self.subset,
            self.offset,
            getattr(self.vcov, "time", None),
            *self.required,
            *self.cluster,
        )
        formula = parse_formula(self.formula)
        nodes = [*filter(None, (formula.left, formula.right)), *(parse_expression(text) for text in texts if text)]
        used = set()
        while nodes:
            node = nodes.pop()
            used.add(node.function if isinstance(node, Call) else node.name if isinstance(node, Name) else "")
            nodes += get_children(node)
        return {name: value for name, value in self.env.items() if name in used}
