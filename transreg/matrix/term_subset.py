"""A centred design with some terms removed and the others coded unchanged, so that it reads the same model frames."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate

from transreg.matrix.centring import CentredDesign, find_raw_powers
from transreg.matrix.design import Design, TermBlock


@dataclass(frozen=True, eq=False)
class _TermSubsetDesign(Design):
    retained_blocks: tuple[TermBlock, ...] = field(kw_only=True)

    @cached_property
    def term_blocks(self) -> tuple[TermBlock, ...]:
        starts = accumulate((len(block.names) for block in self.retained_blocks), initial=0)
        return tuple(replace(block, start=start) for block, start in zip(self.retained_blocks, starts, strict=False))


def drop_term_columns(basis: CentredDesign, positions: Collection[int]) -> CentredDesign:
    """Return `basis` without the terms at `positions` of `design.terms.terms`."""
    design = basis.design
    retained_positions = [position for position in range(len(design.non_intercept_blocks)) if position not in positions]
    blocks = (
        *design.term_blocks[: design.terms.intercept],
        *(design.non_intercept_blocks[position] for position in retained_positions),
    )
    terms = replace(design.terms, terms=tuple(design.terms.terms[position] for position in retained_positions))
    field_values = {
        design_field.name: getattr(design, design_field.name)
        for design_field in fields(Design)
        if design_field.name != "terms"
    }
    reduced = _TermSubsetDesign(terms, **field_values, retained_blocks=blocks)
    columns = [column for block in blocks for column in block.columns]
    return CentredDesign(reduced, basis.shift[[*columns, -1]], find_raw_powers(reduced) if terms.has_constant else ())
