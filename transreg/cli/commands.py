"""The implementation of each subcommand."""

import io
import json
import math
import os
import shutil
import stat
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.csv as arrow_csv

import transreg
from transreg.cli.arguments import READER_OPTIONS
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError
from transreg.formula import deparse_expression, expand_terms, parse_formula
from transreg.formula.ast import Name
from transreg.models.response_model import Support
from transreg.reference_grid.effect_measure import get_effect_measure
from transreg.sources import streamed
from transreg.sources.files.paths import find_files
from transreg.transforms.smooths import has_smooth_term

_FAMILY_OPTIONS = "theta", "variance_power", "bias_correction"
_MODEL_OPTIONS = (
    "reml",
    "weights",
    "subset",
    "offset",
    "na_action",
    "vcov",
    "cluster",
    "family",
    "link",
    *_FAMILY_OPTIONS,
)


def run_command(options: Namespace) -> None:
    if options.command != "predict":
        _check_model_options(options)  # before waiting for standard input
    _check_inputs_not_overwritten(options)
    commands = {
        "fit": _run_fit,
        "predict": _run_predict,
        "anova": _run_anova,
        "modelsummary": _run_modelsummary,
        "validate": _run_validate,
        "report": _run_report,
    }
    commands[options.command](options)


def _run_fit(options: Namespace) -> None:
    with _open_data(options) as data:
        model = _fit_model(options.formula, data, options)
        text = _format_json(_build_model_record(model)) if options.json else str(transreg.summary(model))
        if options.output is not None:
            transreg.save(model, options.output)
    print(text)


def _run_predict(options: Namespace) -> None:
    model = _load_model(options.model)
    settings = _get_supplied_options(
        options, "interval", "method", "level", "se_fit", "scale", "target", "weights", "random"
    )
    with _open_data(options) as data:
        for part_index, part in enumerate(transreg.predict(model, streamed(data), **settings)):
            frame = part.to_frame("fit") if isinstance(part, pd.Series) else part
            if not part_index:
                covariance_notes = resolve_covariance(model).notes if options.interval or options.se_fit else ()
                if (
                    note := " ".join((_format_scale_note(model, options), *covariance_notes)).strip()
                ) and sys.stderr is not None:
                    print(f"transreg: note: {note}", file=sys.stderr)
                print(",".join(frame.columns))
            # Arrow writes numbers many times faster than pandas.
            table, buffer = pa.table({name: frame[name].to_numpy() for name in frame}), io.BytesIO()
            arrow_csv.write_csv(table, buffer, arrow_csv.WriteOptions(include_header=False))
            sys.stdout.write(buffer.getvalue().decode())


def _run_anova(options: Namespace) -> None:
    with _open_models(options) as models:
        table = transreg.anova(*models, **_get_supplied_options(options, "type", "by"))
    frame = table.to_frame()
    labels = {"term": frame.index} if len(models) == 1 else {"formula": [model.formula for model in models]}
    print(_format_json(_to_json_records(pd.DataFrame(labels, frame.index).join(frame))) if options.json else table)


def _run_modelsummary(options: Namespace) -> None:
    settings = _get_supplied_options(
        options, "names", "keep", "drop", "stats", "stars", "exponentiate", "conf_int", "level", "digits"
    )
    with _open_models(options) as models:
        table = transreg.modelsummary(*models, labels=dict(options.labels or ()), **settings)
    print(table if options.to == "text" else getattr(table, f"to_{options.to}")())


def _run_validate(options: Namespace) -> None:
    settings = _get_supplied_options(options, "folds", "groups", "level", "seed")
    with (
        _open_models(options) as models,
        nullcontext() if options.newdata is None else _open_data(options, options.newdata) as newdata,
    ):
        table = transreg.validate(*models, newdata=newdata, **settings)
    print(_format_json(_to_json_records(table.to_frame())) if options.json else table)


def _run_report(options: Namespace) -> None:
    settings = _get_supplied_options(options, "title", "sections")
    with _open_data(options) as data:
        transreg.report(
            _fit_model(options.formula, data, options), options.output, labels=dict(options.labels or ()), **settings
        )


@contextmanager
def _open_models(options: Namespace) -> Iterator[list[transreg.Model]]:
    """Yield a model for each argument: a formula fitted to the data, or a saved model loaded with the data, if any."""
    if _is_model_path(options.data):
        yield [_load_model(path) for path in (options.data, *options.formulas)]
        return
    with _open_data(options) as data:
        yield [
            _load_model(argument, data) if _is_model_path(argument) else _fit_model(argument, data, options)
            for argument in options.formulas
        ]


def _is_model_path(argument: str) -> bool:
    return argument.lower().endswith(".json") and (os.path.exists(argument) or "~" not in argument)


def _load_model(path: str, data: object = None) -> transreg.Model:
    model = transreg.load(path, data)
    if not isinstance(model, transreg.Model):
        raise TransregError(f"{path} holds a design, which has no fit. Save a model, as with transreg fit --save.")
    return model


def _fit_model(formula: str, data: object, options: Namespace) -> transreg.Model:
    settings = _get_supplied_options(options, *_MODEL_OPTIONS)
    if options.vcov == "newey-west":
        settings["vcov"] = transreg.newey_west(options.time, options.lag)
    fit: Any = transreg.gam if has_smooth_term(formula) else transreg.lm if options.family is None else transreg.glm
    if options.family is None and expand_terms(parse_formula(formula)).random:
        if options.vcov is not None or options.cluster is not None:
            raise TransregError(
                "--vcov and --cluster do not apply to a mixed model, whose errors allow for its groups."
            )
        fit = transreg.lmer
    elif settings.pop("reml", None) is not None and not hasattr(options, "formulas"):
        raise TransregError("--no-reml is for a mixed model, whose formula has a term such as (1 | g).")
    model: transreg.Model = fit(formula, data, contrasts=dict(options.contrasts or ()), **settings)
    return model.with_fields(data_name=options.data) if isinstance(data, pd.DataFrame) else model


def _check_model_options(options: Namespace) -> None:
    takes_many_models = hasattr(options, "formulas")
    formulas = (
        [argument for argument in options.formulas if not _is_model_path(argument)]
        if takes_many_models
        else [options.formula]
    )
    if "~" in options.data and any("~" not in formula for formula in formulas):
        order = "DATA FORMULA..." if takes_many_models else "FORMULA DATA"
        raise TransregError(f"the arguments are in the wrong order. Write transreg {options.command} {order}")
    if takes_many_models and not options.formulas and not _is_model_path(options.data):
        raise TransregError(f"{options.command} needs DATA and at least one FORMULA, or a saved model.")
    for formula in formulas:
        parse_formula(formula)
    if takes_many_models and formulas and _is_model_path(options.data):
        raise TransregError(f"{formulas[0]} needs DATA to be fitted to. Put that first, before the saved models.")
    if not formulas and (supplied := _get_supplied_options(options, *_MODEL_OPTIONS, "contrasts")):
        raise TransregError(f"--{min(supplied).replace('_', '-')} is for a formula. A saved model keeps its own.")
    if options.family is None and any(getattr(options, name) is not None for name in _FAMILY_OPTIONS):
        raise TransregError("--theta, --variance-power and --no-bias-correction need --family.")
    if options.link is not None and options.family is None:
        raise TransregError("--link needs a family, as in --family binomial --link probit.")
    if (supplied := _get_supplied_options(options, "time", "lag")) and options.vcov != "newey-west":
        raise TransregError(f"--{min(supplied)} is for --vcov newey-west.")


def _format_scale_note(model: transreg.Model, options: Namespace) -> str:
    """Return a sentence that states the scale of the column `fit`, or "" if it is the untransformed response."""
    scale, left_side = model.response_scale, deparse_expression(model.response)
    name, response_model = scale.variable, model.response_model
    if not response_model.has_additive_errors:
        is_probability = response_model.support is Support.PROPORTION
        mean = f"the probability of {get_effect_measure(model).subject}" if is_probability else f"the mean of {name}"
        if options.scale == "original" or options.interval == "prediction" or response_model.link.name == "identity":
            return f"fit is {mean}."
        return f"fit is on the {response_model.link.name} scale. For {mean}, add --scale original."
    if options.scale == "original":
        if scale.is_linear or options.target in ("mean", "smearing"):
            return f"fit is the mean of {name}, in its own units."
        return f"fit is the median of {name}, in its own units. For its mean, as for totals, add --target mean."
    if not scale.steps:
        return "" if isinstance(model.response, Name) else f"fit is {left_side}."
    mean = "" if scale.is_linear else " for its median, or --scale original --target mean for its mean"
    return f"fit is {left_side}, not {name}. For {name} in its own units, add --scale original{mean}."


def _get_supplied_options(options: Namespace, *names: str) -> dict[str, Any]:
    """Return the options among `names` that were supplied, so that only the public functions define defaults."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


@contextmanager
def _open_data(options: Namespace, argument: str | None = None) -> Iterator[object]:
    """Yield the data `argument`, by default DATA. A pipe is copied to a temporary file, so that it can be reread."""
    name, settings = argument or options.data, _get_supplied_options(options, *READER_OPTIONS)
    if name in transreg.datasets.names() and not os.path.isfile(name):
        if settings:
            raise TransregError(f"there is no file named {name}, and the bundled data set takes no --{min(settings)}.")
        yield transreg.datasets.load(name)
    elif name != "-" and not Path(name).is_fifo():
        yield transreg.data_file(name, **settings)
    elif name == "-" and sys.stdin is None:
        raise TransregError("standard input is closed.")
    else:
        with tempfile.TemporaryDirectory(prefix="transreg-") as directory:
            data = transreg.data_file(copy_path := Path(directory, "input"), **settings)
            with (
                nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe,
                copy_path.open("wb") as file,
            ):
                shutil.copyfileobj(pipe, file)
            yield replace(data, label="standard input" if name == "-" else name)


def _check_inputs_not_overwritten(options: Namespace) -> None:
    """Raise if an output is also an input. Inodes are compared, because links and redirections alias paths."""
    inputs: list[object] = [sys.stdin] if options.data == "-" else []
    for path in filter(None, (options.data, getattr(options, "newdata", None))):
        with suppress(TransregError):  # an invalid path is reported when it is opened
            inputs += [file.path for file in find_files(transreg.data_file(path))]
    inputs += [getattr(options, "model", None), *getattr(options, "formulas", ())]
    input_identities = set(map(_get_file_identity, inputs)) - {None}
    for output, name in ((getattr(options, "output", None), None), (sys.stdout, "standard output")):
        if _get_file_identity(output) in input_identities:
            raise TransregError(f"{name or output} is a file that this command reads. Write to another one.")
    if getattr(options, "output", None) == "-":
        raise TransregError("the output must be a file, not -.")


def _get_file_identity(file: Any) -> tuple[int, int] | None:
    """Return the device and inode of a path or stream that is a regular file, and otherwise None."""
    with suppress(OSError, ValueError, AttributeError):
        status = os.stat(os.path.expanduser(file) if isinstance(file, str) else file.fileno())
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None


def _build_model_record(model: transreg.Model) -> dict[str, Any]:
    """Return the JSON object for `fit --json`."""
    record: dict[str, Any] = {"formula": model.formula}
    if not (response_model := model.response_model).has_additive_errors:
        record |= {"family": response_model.family.name, "link": response_model.link.name}
    record["standard_errors"] = resolve_covariance(model).title or "ordinary"
    record["coefficients"] = _to_json_records(transreg.tidy(model, conf_int=True))
    if model.random_effect_groups:
        record["random_effects"] = _to_json_records(transreg.var_corr(model))
    auxiliary = {parameter.name: parameter.estimate for parameter in model.list_auxiliary_parameters()}
    return record | _to_json_records(transreg.glance(model).assign(**auxiliary))[0]


def _to_json_records(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return the rows of `frame` as dicts, with None for NaN and infinity, which JSON lacks."""
    return [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
        for row in frame.to_dict("records")
    ]


def _format_json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
