"""`save` and `load`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from transreg.errors import TransregError
from transreg.estimators.linear.fit import parse_name_mapping
from transreg.models.model import FittedModel, check_model
from transreg.prediction.model_matrix import LearnedDesign
from transreg.public import public
from transreg.saving.design import DesignRecord
from transreg.saving.file import parse_json, read_file, write_file
from transreg.saving.fitting_data import attach_fitting_data
from transreg.saving.gam import GaussianGamRecord, GeneralisedGamRecord
from transreg.saving.instrumental import InstrumentalModelRecord
from transreg.saving.mixed import MixedModelRecord
from transreg.saving.model import GlmRecord, LinearModelRecord, SavedModel
from transreg.saving.records import Record, to_json_value, validate
from transreg.saving.user_code import MissingUserCodeError, get_env_functions
from transreg.saving.version1 import migrate_version_1

MODEL_RECORDS: tuple[type[SavedModel], ...] = (
    LinearModelRecord,
    GlmRecord,
    InstrumentalModelRecord,
    MixedModelRecord,
    GaussianGamRecord,
    GeneralisedGamRecord,
)

_MAX_CAUSE_LENGTH = 200  # characters: the message of an invalid file may quote any amount of its text


class SavedDesign(Record, frozen=True, tag_field="kind", tag="design"):
    """A design that is saved without a model."""

    design: DesignRecord


@public
def save(model: FittedModel | LearnedDesign, path: str | os.PathLike[str]) -> None:
    """Write a model or a design to `path` as JSON, with no training rows and no code, replacing any file atomically.

    >>> import pathlib, tempfile
    >>> from transreg import datasets, lm, load
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(lm("dist ~ poly(speed, 2)", datasets.load("cars")), pathlib.Path(directory, "cars.json"))
    ...     load(pathlib.Path(directory, "cars.json")).predict({"speed": [21]}).round(2).tolist()
    [65.73]
    """
    document = _write_document(model)
    try:  # read it back now, so that a limit of the format is reported while the data still exist
        _read_document(parse_json(json.dumps(document)), get_env_functions(model.design))
    except (ValueError, TransregError) as error:
        raise TransregError(
            f"this model cannot be saved: {_format_cause(error)}. Simplify it, or use pickle."
        ) from error
    write_file(document, path)


@public
def load(
    path: str | os.PathLike[str],
    data: object = None,
    env: Mapping[str, object] | None = None,
    *,
    weights: object = None,
    subset: object = None,
    offset: object = None,
) -> Any:
    """Return the model or design that `save` wrote to `path`. The file is validated, and nothing in it is executed.

    The model predicts and prints its tables as it did before. Verbs that read the fitted rows, such as `residuals`,
    need `data`, which must hold those same rows, and any array that the fit had as `weights`, `subset` or `offset`.
    `env` supplies the user's functions that the formula calls.

    >>> import pathlib, tempfile
    >>> from transreg import datasets, lm, residuals, save
    >>> cars = datasets.load("cars")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(lm("dist ~ speed", cars), pathlib.Path(directory, "cars.json"))
    ...     m = load(pathlib.Path(directory, "cars.json"), data=cars)
    >>> residuals(m).round(2).tolist()[:2]
    [3.85, 11.85]
    """
    environment = parse_name_mapping("env", env)
    version, document = read_file(path)
    try:
        model = _read_document(migrate_version_1(document) if version == 1 else document, environment)
    except MissingUserCodeError:
        raise
    except Exception as error:  # a step is validated by evaluating it, which can raise any exception
        raise TransregError(
            f"{os.fspath(path)} does not hold a valid model: {_format_cause(error)}. Save it again."
        ) from None
    arrays = {"weights": weights, "subset": subset, "offset": offset}
    if data is None:
        if supplied := [name for name, array in arrays.items() if array is not None]:
            raise TransregError(f"{supplied[0]} requires data, but data=None. Pass data too, or omit {supplied[0]}.")
        return model
    if isinstance(model, LearnedDesign):
        raise TransregError("a design takes no data when it is loaded. Pass the rows to its .matrix(data).")
    return attach_fitting_data(model, data, arrays)


@np.errstate(all="ignore")
def _write_document(model: FittedModel | LearnedDesign) -> Any:
    if isinstance(model, LearnedDesign):
        return to_json_value(SavedDesign(DesignRecord.from_design(model.design, model.design.terms.text)))
    check_model(model)
    for record_type in MODEL_RECORDS:
        if type(model) is record_type.model_type:  # a subclass has state that its parent's record would lose
            return to_json_value(record_type.from_model(model))
    raise TransregError(f"a {type(model).__name__} cannot be saved. Use pickle.")


@np.errstate(all="ignore")
def _read_document(document: Any, env: Mapping[str, object]) -> FittedModel | LearnedDesign:
    kind = document["kind"]
    if kind == SavedDesign.__struct_config__.tag:
        return LearnedDesign(msgspec.convert(document, SavedDesign).design.to_design(env))
    record_types = [record_type for record_type in MODEL_RECORDS if record_type.__struct_config__.tag == kind]
    validate(record_types, f"there is no kind of model named {kind!r:.40} in this release")
    return msgspec.convert(document, record_types[0]).to_model(env)


def _format_cause(error: Exception) -> str:
    if type(error) is KeyError:
        return f"{error.args[0]!r:.60} is missing"
    return str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".")
