"""The fitting data: a design with its source, and passes over their model frames."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, ClassVar

from transreg.columns import Matrix
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.sources import Block, Source

_FRAME_CACHE_VALUES = 2**22  # 32 MB
_get_frame_fields = attrgetter(*ModelFrame.__match_args__)
_ROW_ERRORS_INDEX = ModelFrame.__match_args__.index("row_errors")


@dataclass(frozen=True, eq=False)
class FittingData:
    """A design and the source that it was learned from. For in-memory data, frames are cached up to `budget` values."""

    design: Design
    source: Source
    budget: int = field(default=_FRAME_CACHE_VALUES, kw_only=True)

    is_sample: ClassVar[bool] = False  # whether a pass sees only some of the rows of `source`

    def with_cache_budget(self, budget: int) -> FittingData:
        """Return the same data with a cache of `budget` values, if that would cache more frames."""
        if budget <= self.budget:
            return self
        needed = _count_allocated_columns(self.design, copied=True) * (self.source.size or 0)
        return replace(self, budget=budget) if self.budget < min(needed, budget) else self

    def reduce[S](self, summarise: Callable[[ModelFrame], S], merge: Callable[[S, S], S]) -> S:
        """Return `summarise` of each model frame, combined by `merge`, from one pass."""
        return self.source.reduce(self.build_block_function(summarise), merge)

    def build_frame_reader(self) -> Callable[[Block], ModelFrame]:
        return partial(build_model_frame, self.design)

    def build_block_function[S](self, function: Callable[[ModelFrame], S]) -> Callable[[Block], S]:
        """Return a function that applies `function` to a block's model frame."""
        # The closures must not capture self, which would pickle the source for another process.
        design, read_block, cache = self.design, self.build_frame_reader(), self._frame_cache
        if not self.source.in_memory:
            return lambda block: function(read_block(block))
        max_columns = self.budget / max(self.source.size or 0, 1)

        def apply_to_cached_frame(block: Block) -> S:
            if (frame := cache.get((block.start, block.size))) is None:
                frame = read_block(block)
                if _count_allocated_columns(design, copied=frame.rows is not None) <= max_columns:
                    cache[block.start, block.size] = frame
            return function(_copy_frame(frame))

        return apply_to_cached_frame

    @cached_property
    def _frame_cache(self) -> dict[tuple[int, int], ModelFrame]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_frame_cache"}


def _copy_frame(frame: ModelFrame) -> ModelFrame:
    """Return `frame` with its own `row_errors`, which verbs append to. It makes far fewer calls than `replace`."""
    values = list(_get_frame_fields(frame))
    values[_ROW_ERRORS_INDEX] = dict(frame.row_errors)
    return ModelFrame(*values)


def _count_allocated_columns(design: Design, copied: bool) -> int:
    """Return the columns that a frame allocates. Unless rows were `copied`, an untransformed numeric one is a view."""
    widths = [
        len(variable.expr.prototype.labels) if type(variable.expr.prototype) is Matrix else 1
        for variable in design.without_absorbed.row_variables
        if copied or variable.is_factor or variable.expr.arguments
    ]
    return len(design.grouping_factors) + sum(widths)
