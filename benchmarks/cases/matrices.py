"""`model_matrix`, dense and sparse, from a pandas frame."""

from harness import Case, Python, R
from peers import build_import_setup, to_python_formula
from tables import generate_mixed_data, generate_numeric_data, join_predictors

import transreg as tr

MILLION = 1_000_000


def build_matrix_case(name, target, data, formula, output="pandas"):
    """The answer is the matrix's shape and the sum of its cells."""

    def summarise_matrix(matrix):
        return [*matrix.shape, matrix.sum().sum()]

    def run_formulaic(arguments):
        return arguments[0].model_matrix(to_python_formula(formula), arguments[1], output=output)

    function, packages = ("sparse.model.matrix", ("Matrix",)) if output == "sparse" else ("model.matrix", ())
    peers = {
        function: R(f"{function}({formula}, d)", answer="c(dim(result), sum(result))", packages=packages),
        "formulaic": Python(run_formulaic, build_import_setup("formulaic"), summarise_matrix),
    }
    transreg_job = Python(lambda frame: tr.model_matrix(formula, frame, output=output), answer=summarise_matrix)
    return Case(f"`model_matrix`, 1,000,000 rows, {name}", target, data, transreg_job, peers)


CASES = [
    build_matrix_case(
        "a spline and an interaction", 3, lambda: generate_mixed_data(MILLION), "~ bs(z, df = 6) + log(x) * g"
    ),
    build_matrix_case("20 plain columns", 1, lambda: generate_numeric_data(MILLION, 20), f"~ {join_predictors(20)}"),
    build_matrix_case(
        "sparse, two factors of 200 levels", 3, lambda: generate_mixed_data(MILLION), "~ x + h + k", "sparse"
    ),
    build_matrix_case(
        "sparse, a slope for each of 200 levels", 3, lambda: generate_mixed_data(MILLION), "~ x * h + g", "sparse"
    ),
    build_matrix_case(
        "sparse, 20,000 levels", 3, lambda: generate_mixed_data(MILLION, levels=20_000), "~ x + h", "sparse"
    ),
]
