"""`save` and `load`, beside R's saveRDS and readRDS."""

import tempfile
from pathlib import Path

from harness import Case, Python, R
from peers import copy_without_cache
from tables import MAIN_FORMULA, generate_mixed_data

import transreg as tr


def save_and_load(model):
    model = copy_without_cache(model)  # so that each repeat summarises the rows, as a first save does
    with tempfile.TemporaryDirectory() as directory:
        tr.save(model, Path(directory, "model.json"))
        return tr.load(Path(directory, "model.json"))


CASES = [
    Case(
        "`save` and `load`, 200,000 rows",
        2,
        lambda: generate_mixed_data(200_000),
        Python(save_and_load, lambda data: tr.lm(MAIN_FORMULA, data), tr.sigma),
        {
            "lm": R(
                "saveRDS(m, file, compress = FALSE); readRDS(file)",
                f"m <- lm({MAIN_FORMULA}, d); file <- tempfile()",
                "sigma(result)",
            )
        },
    )
]
