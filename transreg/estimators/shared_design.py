"""One learned design for several fits to different rows, so that each coefficient has one meaning."""

from collections.abc import Callable
from dataclasses import replace

from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS, ModelSpec
from transreg.sources import Source
from transreg.sources.derived import SelectedRows, SharedState

type DesignLearner = Callable[[ModelSpec, Source], tuple[Design, Source]]


def get_shared_design(spec: ModelSpec, source: Source, learn: DesignLearner) -> tuple[Design, Source]:
    """Return the design that `source` shares with other rows, and `source` with its columns selected."""
    assert isinstance(source, SelectedRows) and source.shared is not None
    design = learn_shared_design(spec, source.shared, learn)
    if source.selection.relabelled:  # these rows have their own absorbed or random groups
        own_design = learn(spec, replace(source, shared=None))[0]
        design = replace(own_design, variables=design.variables, response=design.response, offsets=design.offsets)
    return design, source.select(tuple(design.inputs))


def get_learning_rows(rows: FittingData) -> FittingData:
    """Return the rows from which to learn further state of `rows.design`: all that share it, or else `rows`."""
    if not isinstance(rows.source, SelectedRows) or rows.source.shared is None:
        return rows
    return FittingData(rows.design, rows.source.shared.source.select(tuple(rows.design.inputs)))


def learn_shared_design(spec: ModelSpec, shared: SharedState, learn: DesignLearner) -> Design:
    """Return the design of `spec` with the levels of all rows of `shared.source`, calling `learn` on a cache miss."""
    arguments = spec.formula, spec.weights, spec.subset, spec.offset, spec.na_action, spec.required, spec.family
    key = *arguments, *spec.contrasts.items(), *((name, id(value)) for name, value in spec.env.items())
    if key not in shared.designs:
        design, source = learn(spec, shared.source)
        assert design.response is not None
        # The response may still be a matrix or a factor, and an undefined value concerns only the fits that have it.
        scanned = replace(design, response=None, required=(*design.required, design.response))
        variables = scan_levels(scanned, source, checks_rows=False)[0].design.variables
        shared.designs[key] = replace(design, variables=variables), spec.env  # the reference keeps each id unique
    return shared.designs[key][0]  # type: ignore[no-any-return]


def bind_attached_arguments(spec: ModelSpec, design: Design) -> ModelSpec:
    """Return `spec` with each argument such as subset="1:20" replaced by the column that `design` has for it.

    Row numbers would otherwise be applied again to a selection of the rows.
    """
    attached = {role: f"`{name}`" for role, name in ARRAY_ARGUMENT_COLUMNS.items() if name in design.inputs}
    return replace(spec, **attached)  # type: ignore[arg-type]
