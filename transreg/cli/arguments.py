"""The argument parser and help text of the command line."""

import argparse
from importlib.metadata import version
from typing import Any, NoReturn

from transreg import datasets
from transreg.sources.files.options import FILE_FORMATS

# The argparse settings for each keyword of data_file, which is also the name of its flag.
READER_OPTIONS: dict[str, dict[str, Any]] = {
    "sep": {"metavar": "CHAR", "help": "what separates fields, such as ';', tab or whitespace"},
    "decimal": {"metavar": "CHAR", "help": "the decimal mark, '.' or ','"},
    "thousands": {"metavar": "CHAR", "help": "the mark between thousands"},
    "encoding": {"metavar": "NAME", "help": "such as cp1252 or utf-16 (default: utf-8)"},
    "skip": {"metavar": "N", "type": int, "help": "rows above the header"},
    "header": {
        "action": argparse.BooleanOptionalAction,
        "help": "--no-header if the first row is data, named V1, V2, ...",
    },
    "footer": {"metavar": "N", "type": int, "help": "rows to leave out at the end"},
    "sheet": {"metavar": "NAME", "help": "a workbook's sheet, by name or by position from 1"},
    "dates": {"metavar": "FORMAT", "help": "how dates are written, such as %%d/%%m/%%Y"},
    "format": {"choices": tuple(FILE_FORMATS), "help": "for a file that has another extension"},
    "na": {"metavar": "TEXT", "action": "append", "help": "what means missing (default: NA); may be repeated"},
    "symbols": {"metavar": "TEXT", "action": "append", "help": "a sign to drop from numbers, as '$'; may be repeated"},
    "text": {"metavar": "COLUMN", "action": "append", "help": "a column to leave as text; may be repeated"},
    "names": {"metavar": "NAME", "action": "append", "help": "a name in place of the header's; repeat for each column"},
}

_DATA_HELP = (
    f"a CSV, Parquet, Feather, spreadsheet, Stata, SPSS or SAS file, a quoted glob, - for standard input, "
    f"or one of: {', '.join(datasets.names())}"
)
_FORMULA_HELP = "in R's language and in quotes, such as 'log(y) ~ poly(x, 2) + g'"
_EXAMPLES = {
    "fit": "transreg fit 'log(dist) ~ log(speed)' cars --save model.json",
    "predict": "transreg predict model.json new.csv --interval prediction --scale original",
    "anova": "transreg anova mpg 'hwy ~ poly(displ, 2)' 'hwy ~ poly(displ, 3)'",
    "modelsummary": "transreg modelsummary mpg 'hwy ~ displ' 'hwy ~ displ + drv' --stars --to latex",
    "validate": "transreg validate mpg 'hwy ~ displ' 'log(hwy) ~ ns(displ, 3)' --folds 5",
    "report": "transreg report 'log(dist) ~ log(speed)' cars -o report.html",
}


class _CommandParser(argparse.ArgumentParser):
    """A parser whose usage errors are a single line."""

    def error(self, message: str) -> NoReturn:
        hint = ""
        if message.startswith("unrecognized arguments") and "--" not in message:
            hint = " Put each formula in quotes."
        elif message.startswith("argument --vcov") and "'CR2'" in message:
            message = "--cluster gives CR2 by default, so omit --vcov"
        self.exit(2, f"transreg: error: {message}.{hint} See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _CommandParser(
        prog="transreg",
        description="Regression with R's formulas and R's tables.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()) + "\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"transreg {version('transreg')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, title="commands")

    def add_command(name: str, help_text: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=help_text,
            description=f"{help_text[0].upper()}{help_text[1:]}.",
            epilog=f"example:\n  {_EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a later option must not break a script
        )

    _add_fit_arguments(add_command("fit", "fit a model and print its summary"))
    _add_predict_arguments(
        add_command("predict", "write a saved model's predictions as CSV, a row for each row of the data")
    )
    _add_anova_arguments(add_command("anova", "test one model's terms, or compare nested models"))
    _add_modelsummary_arguments(add_command("modelsummary", "set models side by side, in a table for a paper"))
    _add_validate_arguments(add_command("validate", "score models by cross-validation, or on new rows"))
    _add_report_arguments(add_command("report", "fit a model and write one HTML page about it"))
    for command_parser in commands.choices.values():
        group = command_parser.add_argument_group("reading DATA")
        for name, settings in READER_OPTIONS.items():
            group.add_argument(f"--{name}", **settings)
    return parser


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("formula", metavar="FORMULA", help=_FORMULA_HELP)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument("--save", dest="output", metavar="FILE", help="also save the model, for transreg predict")
    parser.add_argument("--json", action="store_true", help="print unrounded numbers as JSON, and not the table")
    _add_model_arguments(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from transreg fit --save, or from save() in Python")
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument("--interval", choices=("confidence", "prediction"), help="add the columns lwr and upr")
    parser.add_argument("--method", choices=("normal", "calibrated"), help="of a prediction interval")
    parser.add_argument("--level", type=float, metavar="P", help="of the interval (default: 0.95)")
    parser.add_argument(
        "--no-random", dest="random", action="store_false", default=None, help="omit the random effects"
    )
    parser.add_argument("--se-fit", action="store_const", const=True, help="add the column se_fit")
    parser.add_argument(
        "--scale", choices=("model", "original"), help="original undoes a link, or a left side as log(y)"
    )
    parser.add_argument("--target", choices=("median", "mean", "smearing"), help="what --scale original estimates")
    parser.add_argument("--weights", metavar="EXPR", help="each new row's weight, for a prediction interval")


def _add_model_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument(
        "formulas", metavar="FORMULA", nargs="*", help=f"{_FORMULA_HELP}, or a saved model's .json file"
    )


def _add_anova_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_list_arguments(parser)
    parser.add_argument("--type", type=int, choices=(1, 2, 3), help="of one model's sums of squares (default: 1)")
    parser.add_argument("--by", choices=("variable",), help="one test for each variable, and not for each term")
    parser.add_argument("--json", action="store_true", help="print unrounded numbers as JSON, and not the table")
    _add_model_arguments(parser)


def _add_modelsummary_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_list_arguments(parser)
    parser.add_argument("--to", choices=("text", "markdown", "html", "latex"), default="text", help="(default: text)")
    for flag, name, help_text in (
        ("--name", "names", "a heading; repeat for each model"),
        ("--keep", "keep", "a coefficient, term or variable to show; may be repeated"),
        ("--drop", "drop", "one to leave out; may be repeated"),
        ("--stat", "stats", "a row such as nobs, r_squared or aic; may be repeated"),
    ):
        parser.add_argument(flag, dest=name, metavar="NAME", action="append", help=help_text)
    for flag, help_text in (
        ("--stars", "mark small p-values"),
        ("--exponentiate", "show ratios, for a log response or a log or logit link"),
        ("--conf-int", "show intervals in place of standard errors"),
    ):
        parser.add_argument(flag, action="store_const", const=True, help=help_text)
    parser.add_argument("--level", type=float, metavar="P", help="of the intervals (default: 0.95)")
    parser.add_argument("--digits", type=int, metavar="N", help="a fixed number of decimals")
    _add_label_argument(parser)
    _add_model_arguments(parser)


def _add_validate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_list_arguments(parser)
    parser.add_argument("--newdata", metavar="DATA", help="rows to score, in place of cross-validation")
    parser.add_argument("--folds", type=int, metavar="N", help="the number of folds (default: 10)")
    parser.add_argument("--groups", metavar="COLUMN", help="keep each of its groups in one fold (default: --cluster)")
    parser.add_argument("--level", type=float, metavar="P", help="of the prediction interval (default: 0.9)")
    parser.add_argument("--seed", type=int, metavar="N", help="for the assignment to folds (default: 0)")
    parser.add_argument("--json", action="store_true", help="print unrounded numbers as JSON, and not the table")
    _add_model_arguments(parser)


def _add_label_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "a reader's name for a column, as 'wage=weekly wage ($)'; may be repeated"
    parser.add_argument(
        "--label", dest="labels", metavar="COLUMN=TEXT", type=_parse_label, action="append", help=help_text
    )


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("formula", metavar="FORMULA", help=_FORMULA_HELP)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the page to write")
    parser.add_argument("--title", metavar="TEXT", help="the page's heading")
    parser.add_argument(
        "--section", dest="sections", metavar="NAME", action="append", help="such as findings; may be repeated"
    )
    _add_label_argument(parser)
    _add_model_arguments(parser)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fitting")
    group.add_argument(
        "--family", metavar="NAME", help="fit a glm: binomial, poisson, quasipoisson, negbin, Gamma, ..."
    )
    group.add_argument("--link", metavar="NAME", help="such as probit or log, in place of the family's own")
    group.add_argument("--theta", metavar="NUMBER", type=float, help="fix the shape of --family negbin")
    group.add_argument("--variance-power", metavar="NUMBER", type=float, help="of --family tweedie, such as 1.5")
    group.add_argument(
        "--no-bias-correction",
        dest="bias_correction",
        action="store_false",
        default=None,
        help="with absorbed factors, give the estimates of a glm with dummies",
    )
    group.add_argument(
        "--no-reml", dest="reml", action="store_false", default=None, help="fit (1 | g) by maximum likelihood"
    )
    group.add_argument("--weights", metavar="EXPR", help="such as '1/x'")
    group.add_argument("--subset", metavar="EXPR", help="the rows to fit, such as 'year > 2000'")
    group.add_argument("--offset", metavar="EXPR", help="a term whose coefficient is 1")
    group.add_argument("--na-action", choices=("omit", "fail"), help="for rows with missing values (default: omit)")
    group.add_argument(
        "--contrasts",
        metavar="FACTOR=NAME",
        type=_parse_contrast,
        action="append",
        help="such as g=contr.sum; may be repeated",
    )
    group = parser.add_argument_group("standard errors")
    group.add_argument("--vcov", choices=("iid", "HC0", "HC1", "HC2", "HC3", "newey-west"), help="their kind")
    group.add_argument("--cluster", metavar="COLUMN", help="such as firm, or 'firm + year' for two ways")
    group.add_argument("--time", metavar="COLUMN", help="for newey-west: what orders the rows (default: the file)")
    group.add_argument("--lag", type=int, metavar="N", help="for newey-west: how far apart rows may be correlated")


def _parse_label(text: str) -> tuple[str, str]:
    name, _, label = text.partition("=")
    if not name or not label:
        raise argparse.ArgumentTypeError(f"write it as in 'wage=weekly wage', not {text}")
    return name.strip(), label.strip()


def _parse_contrast(text: str) -> tuple[str, str]:
    factor, _, name = text.rpartition("=")
    if not factor:
        raise argparse.ArgumentTypeError(f"write it as in g=contr.sum, not {text}")
    return factor.strip(), name.strip()
