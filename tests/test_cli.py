"""The command line. Numbers are R's. Most tests call main() in this process, and those of pipes start another."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import transreg as tr
from transreg.cli import main

CARS = tr.datasets.load("cars")
COMMAND = [sys.executable, "-m", "transreg"]

posix = pytest.mark.skipif(os.name != "posix", reason="pipes and links")


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    CARS.to_csv("cars.csv", index=False)
    tr.save(tr.lm("log(dist) ~ log(speed)", CARS), "model.json")

    def call_main(*arguments, stdin_text="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_text.encode())))
        actual, printed = main(arguments), capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return call_main


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(("data", "call"), [("cars", "cars"), ("cars.csv", '"cars.csv"'), ("-", '"standard input"')])
def test_fit_prints_the_summary(run_cli, data, call):
    out, err = run_cli("fit", "dist ~ speed", data, stdin_text=CARS.to_csv(index=False))
    assert f"lm(formula = dist ~ speed, data = {call})" in out
    assert "speed         3.9324     0.4155   9.464 1.49e-12 ***" in out
    assert err == ""


def test_file_takes_precedence_over_bundled_data_set(run_cli):
    CARS.head(10).to_csv("cars", index=False)
    assert parse_strict_json(run_cli("fit", "dist ~ speed", "cars", "--json").out)["nobs"] == 10


def test_model_and_reader_options_are_applied(run_cli):
    stdin_text = "A title\n" + (CARS / 2).to_csv(index=False, sep=";", decimal=",")
    options = "--skip", "1", "--decimal", ",", "--weights", "1/speed", "--subset", "speed > 4", "--offset", "speed"
    actual = parse_strict_json(run_cli("fit", "dist ~ speed", "-", "--json", *options, stdin_text=stdin_text).out)
    x, y = (CARS[CARS["speed"] > 8] / 2).to_numpy().T
    assert_allclose([row["estimate"] for row in actual["coefficients"]], np.polyfit(x, y - x, 1, w=x**-0.5)[::-1])
    out = run_cli("fit", "breaks ~ wool", "warpbreaks", "--contrasts", "wool=contr.sum", "--vcov", "HC3").out
    assert "wool1" in out


def test_json_is_valid_with_an_aliased_coefficient(run_cli):
    out, err = run_cli("fit", "dist ~ speed + I(2 * speed)", "cars", "--json")
    assert [row["estimate"] for row in parse_strict_json(out)["coefficients"]] == pytest.approx(
        [-17.579095, 3.932409, None]
    )
    assert err.startswith("transreg: warning: no coefficient") and err.count("\n") == 1


def test_saved_model_predicts_each_input_row(run_cli):
    run_cli("fit", "hwy ~ poly(displ, 2)", "mpg", "--save", "quad.json")
    out = run_cli("predict", "quad.json", "-", "--interval", "prediction", stdin_text="id,displ\na,6\nb,\nc,6\n").out
    frame = pd.read_csv(io.StringIO(out))
    assert list(frame) == ["fit", "lwr", "upr"]
    assert_allclose(frame, [[18.11906, 11.245, 24.99313], [np.nan] * 3, [18.11906, 11.245, 24.99313]], rtol=1e-6)


def test_predict_streams_and_warns_once(run_cli, monkeypatch):
    speed = np.arange(200_000) % 1000 - 1.0
    pd.DataFrame({"speed": speed}).to_csv("new.csv", index=False)
    writes, write = [], sys.stdout.write
    monkeypatch.setattr(sys.stdout, "write", lambda text: writes.append(len(text)) or write(text))
    out, err = run_cli("predict", "model.json", "new.csv", "--scale", "original", "--target", "mean")
    with pytest.warns(tr.TransregWarning):
        expected = tr.predict(tr.load("model.json"), "new.csv", scale="original", target="mean")
    assert_array_equal(np.array(out.split()[1:], float), expected)
    assert max(writes) < len(out) / 2
    assert err.count("warning") == 2 and "400 rows" in err and "extrapolates far" in err


def test_predict_retains_blank_rows(run_cli):
    out = run_cli("predict", "model.json", "-", stdin_text="id,speed\na,10\n,\nc,21\n\n").out
    assert np.isnan(np.array(out.split()[1:], float)).tolist() == [False, True, False]


def test_predict_with_no_rows(run_cli):
    assert run_cli("predict", "model.json", "-", "--se-fit", stdin_text="speed\n").out == "fit,se_fit\n"


def test_anova(run_cli):
    formulas = "hwy ~ poly(displ, 2)", "hwy ~ poly(displ, 3)"
    assert "3.8217" in run_cli("anova", "mpg", *formulas).out
    assert parse_strict_json(run_cli("anova", "mpg", *formulas, "--json").out)[1]["F"] == pytest.approx(
        3.8217, abs=5e-5
    )
    rows = parse_strict_json(run_cli("anova", "cars", "dist ~ speed", "--type", "2", "--json").out)
    assert (rows[0]["term"], rows[0]["F value"]) == ("speed", pytest.approx(89.567, abs=5e-4))


def test_family_and_link_options_fit_a_glm(run_cli):
    actual = parse_strict_json(
        run_cli("fit", "am ~ wt", "mtcars", "--family", "binomial", "--link", "probit", "--json").out
    )
    assert (actual["family"], actual["link"]) == ("binomial", "probit")
    assert_allclose([row["estimate"] for row in actual["coefficients"]], [6.726408, -2.257763], rtol=1e-5)


def test_covariance_is_saved_with_the_model(run_cli):
    errors = "--vcov", "newey-west", "--lag", "3"
    actual = parse_strict_json(run_cli("fit", "dist ~ speed", "cars", *errors, "--json", "--save", "serial.json").out)
    assert_allclose([row["std_error"] for row in actual["coefficients"]], [6.6279427, 0.5032301], rtol=1e-6)
    out, err = run_cli("predict", "serial.json", "-", "--se-fit", stdin_text="speed\n0\n")
    assert float(out.split(",")[-1]) == pytest.approx(6.6279427)
    assert "Newey-West" in actual["standard_errors"] and "Newey-West" in err
    assert "clustered (HC1) by cyl" in run_cli("anova", "mtcars", "mpg ~ wt", "--cluster", "cyl", "--vcov", "HC1").out


@pytest.mark.parametrize(
    ("fit", "options", "expected_text"),
    [
        (("dist ~ speed",), (), ""),
        (("log(dist) ~ speed",), (), "fit is log(dist), not dist. For dist in its own units, add --scale original"),
        (("log(dist) ~ speed",), ("--scale", "original"), "fit is the median of dist"),
        (("log(dist) ~ speed",), ("--scale", "original", "--target", "smearing"), "fit is the mean of dist"),
        (("I(dist/speed) ~ speed",), (), "fit is I(dist/speed)."),
        (("dist ~ speed", "--family", "poisson"), (), "fit is on the log scale"),
        (("I(dist > 40) ~ speed", "--family", "binomial"), ("--scale", "original"), "probability of dist > 40"),
    ],
)
def test_predict_reports_the_output_scale(run_cli, fit, options, expected_text):
    run_cli("fit", fit[0], "cars", *fit[1:], "--save", "m.json")
    out, err = run_cli("predict", "m.json", "cars", *options)
    assert out.splitlines()[0] == "fit"
    assert expected_text in err and err.count("\n") == bool(expected_text)


@pytest.mark.parametrize("output_format", ["text", "markdown", "html", "latex"])
def test_modelsummary(run_cli, output_format):
    formulas, options = ("mpg ~ wt", "mpg ~ wt + hp"), ("--stars", "--drop", "hp", "--label", "wt=weight = mass")
    out = run_cli("modelsummary", "mtcars", *formulas, *options, "--to", output_format).out
    assert all(text in out for text in ("5.344", "3.878", "weight = mass", "not shown: hp"))
    assert ("\\toprule" in out, "<table" in out, "| :--" in out) == (
        output_format == "latex",
        output_format == "html",
        output_format == "markdown",
    )


def test_report(run_cli, tmp_path):
    pytest.importorskip("matplotlib")
    assert run_cli("report", "dist ~ speed", "-", "-o", "page.html", stdin_text=CARS.to_csv(index=False)).out == ""
    assert "3.9324" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("command", [(), ("fit",), ("predict",), ("anova",), ("modelsummary",), ("report",)])
def test_help_has_an_example(run_cli, command):
    assert f"\n  transreg {''.join(command)}" in run_cli(*command, "--help").out


def test_version(run_cli):
    assert run_cli("--version").out.startswith("transreg 0.")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ((), 2, "COMMAND"),
        (("fit", "dist", "~", "speed", "cars"), 2, "in quotes"),
        (("fit", "dist ~ speed", "cars", "--contrasts", "sum"), 2, "g=contr.sum"),
        (("fit", "dist ~ sped", "cars"), 1, "Did you mean speed"),
        (("fit", "cars.csv", "dist ~ speed"), 1, "transreg fit FORMULA DATA"),
        (("validate", "dist ~ speed", "cars.csv"), 1, "transreg validate DATA FORMULA"),
        (("fit", "dist", "cars.csv"), 1, "needs a ~"),
        (("anova", "cars.csv"), 1, "at least one FORMULA"),
        (("fit", "dist ~ speed", "cars", "--vcov", "CR2"), 2, "--cluster gives CR2"),
        (("fit", "dist ~ speed", "absent.csv"), 1, "absent.csv"),
        (("fit", "dist ~ speed", "-"), 1, "standard input"),
        (("fit", "dist ~ speed", "cars", "--sep", ";"), 1, "no file named cars"),
        (("fit", "dist ~ speed", "cars", "--save", "absent/model.json"), 1, "cannot write"),
        (("fit", "dist ~ speed", "cars", "--link", "log"), 1, "needs a family"),
        (("fit", "dist ~ speed", "cars", "--family", "poison"), 1, "Did you mean poisson"),
        (("fit", "dist ~ speed", "cars", "--lag", "3"), 1, "for --vcov newey-west"),
        (("modelsummary", "cars", "dist ~ speed", "--label", "speed"), 2, "wage=weekly wage"),
        (("predict", "cars.csv", "model.json"), 1, "not a saved model"),
        (("predict", "model.json", "mpg"), 1, "no column named speed"),
        (("predict", "model.json", "cars", "--interval", "confidence", "--level", "95"), 1, "between 0 and 1"),
        (("anova", "cars", "dist ~ speed", "log(dist) ~ speed"), 1, "one response"),
    ],
)
def test_failure_prints_short_error_and_no_output(run_cli, arguments, status, expected_text):
    out, err = run_cli(*arguments, status=status)
    assert out == ""
    assert err.startswith("transreg: error: ") and expected_text in err and err.count("\n") <= 3


@posix
@pytest.mark.parametrize(
    "arguments",
    [
        ("fit", "dist ~ speed", "cars.csv", "--save", "./cars.csv"),
        ("fit", "dist ~ speed", "car*.csv", "--save", "link"),
        ("report", "dist ~ speed", "cars.csv", "-o", "cars.csv"),
        ("fit", "dist ~ speed", ".", "--save", "part.parquet"),
    ],
)
def test_input_is_never_overwritten(run_cli, arguments):
    os.symlink("cars.csv", "link")
    CARS.to_parquet("part.parquet")
    assert "that this command reads" in run_cli(*arguments, status=1).err
    pd.testing.assert_frame_equal(pd.read_csv("cars.csv"), CARS)


def test_input_is_not_overwritten_through_redirection(run_cli, monkeypatch):
    with open("cars.csv") as reading, open("cars.csv", "a") as appending, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", reading)
        assert main(["fit", "dist ~ speed", "-", "--save", "cars.csv"]) == 1
        patch.setattr(sys, "stdout", appending)
        assert main(["predict", "model.json", "cars.csv"]) == 1
    pd.testing.assert_frame_equal(pd.read_csv("cars.csv"), CARS)


@pytest.mark.parametrize(
    ("error", "status", "expected_text"),
    [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 1, "memory"), (KeyError("k"), 1, "unexpected KeyError")],
)
def test_exception_prints_no_traceback(run_cli, monkeypatch, error, status, expected_text):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(tr, "lm", raise_error)
    assert expected_text in run_cli("fit", "dist ~ speed", "cars", status=status).err


@posix
def test_broken_pipe_prints_no_error(run_cli):
    reading, writing = os.pipe()
    os.close(reading)
    process = subprocess.run([*COMMAND, "predict", "model.json", "cars.csv"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert process.returncode == 141 and b"error" not in process.stderr


def test_unwritable_output(run_cli):
    with open("model.json") as read_only:
        process = subprocess.run([*COMMAND, "fit", "dist ~ speed", "cars"], stdout=read_only, stderr=subprocess.PIPE)
    assert process.returncode == 1 and process.stderr.startswith(b"transreg: error: cannot write")
    assert process.stderr.count(b"\n") == 1


def test_ascii_stdout_escapes_non_ascii_names():
    stdin_text, env = "y,größe\n1,1\n3,2\n2,3\n".encode(), {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = subprocess.run([*COMMAND, "fit", "y ~ .", "-"], input=stdin_text, capture_output=True, env=env)
    assert (process.returncode, process.stderr) == (0, b"")
    assert rb"gr\xf6\xdfe" in process.stdout


def test_saved_models_can_replace_formulas(run_cli):
    run_cli("fit", "dist ~ speed", "cars", "--save", "line.json")
    run_cli("fit", "dist ~ speed + I(speed^2)", "cars", "--save", "curve.json")
    for arguments in (("line.json", "curve.json"), ("cars.csv", "line.json", "dist ~ poly(speed, 2)")):
        assert parse_strict_json(run_cli("anova", *arguments, "--json").out)[1]["F"] == pytest.approx(2.296, abs=1e-3)
        assert "3.932" in run_cli("modelsummary", *arguments).out
    assert "needs DATA" in run_cli("anova", "line.json", "dist ~ 1", status=1).err
    assert "keeps its own" in run_cli("modelsummary", "cars", "line.json", "--vcov", "HC1", status=1).err


def test_single_saved_model_needs_no_data(run_cli):
    assert "1.602" in run_cli("modelsummary", "model.json").out
    assert "log(speed)" in run_cli("anova", "model.json").out
    (scores,) = parse_strict_json(run_cli("validate", "model.json", "--newdata", "cars.csv", "--json").out)
    assert scores["rows"] == 50


def test_options_may_precede_formulas(run_cli):
    assert "Type II" in run_cli("anova", "cars", "--type", "2", "dist ~ speed").out


def test_saved_design_is_rejected_as_model(run_cli):
    tr.save(tr.design("~ speed", CARS), "design.json")
    assert "holds a design" in run_cli("predict", "design.json", "cars", status=1).err


def test_json_has_theta(run_cli):
    actual = parse_strict_json(
        run_cli("fit", "breaks ~ wool + tension", "warpbreaks", "--family", "negbin", "--json").out
    )
    assert actual["theta"] == pytest.approx(9.944385, rel=1e-5)  # MASS::glm.nb
