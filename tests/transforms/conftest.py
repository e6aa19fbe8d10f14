from functools import reduce

import numpy as np
import pytest

from transreg.columns import is_missing, take_rows
from transreg.formula import parse_expression
from transreg.passes.scheduler import run_passes
from transreg.transforms import CompileScope, Expr, compile_node, evaluate_expression, learn_implicit_factor


class BlockedData:
    """Columns in blocks of `block_size` rows, on which expressions are learned and evaluated."""

    def __init__(self, columns, block_size=None, env=None):
        self.columns = {
            name: np.array(values, float) if isinstance(values, list) else values for name, values in columns.items()
        }
        row_count = len(is_missing(next(iter(self.columns.values()))))
        chunks = [slice(None)]
        if block_size:
            chunks = [slice(0, 0), *(slice(start, start + block_size) for start in range(0, row_count, block_size))]
        self.blocks = [{name: take_rows(column, chunk) for name, column in self.columns.items()} for chunk in chunks]
        self.env, self.pass_count = env or {}, 0

    def run_learner(self, learner):
        def run_pass(summarise, merge):
            self.pass_count += 1
            return reduce(merge, map(summarise, self.blocks))

        with np.errstate(all="ignore"):
            return run_passes(learner, run_pass, evaluate_expression)

    def learn(self, text):
        prototypes = {name: take_rows(column, slice(0, 0)) for name, column in self.columns.items()}
        scope = CompileScope(text, prototypes, tuple(prototypes), self.env)
        return self.run_learner(compile_node(parse_expression(text), scope))

    def apply(self, expr, replace_undefined=False):
        with np.errstate(all="ignore"):
            return evaluate_expression(expr, self.columns, replace_undefined) if isinstance(expr, Expr) else expr

    def evaluate_text(self, text):
        return self.apply(self.learn(text))

    def evaluate_as_factor(self, text):
        return self.apply(self.run_learner(learn_implicit_factor(self.learn(text))))


@pytest.fixture
def make_data():
    return BlockedData
