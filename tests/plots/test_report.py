"""The HTML report: its contents, how the file is written, and its layout in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import transreg as tr

CARS, MPG = map(tr.datasets.load, ("cars", "mpg"))
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
MEASURE = """
const lines = cell => {
  const range = cell.ownerDocument.createRange();
  range.selectNodeContents(cell);
  return range.getBoundingClientRect().height / (2 * parseFloat(getComputedStyle(cell).fontSize));
};
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, root = page.documentElement, all = name => [...page.querySelectorAll(name)];
  return {
    overflow: root.scrollWidth - root.clientWidth, text: page.body.innerText, injected: all("script, b, i").length,
    images: all("img").map(image => image.naturalWidth), tables: all("table").length,
    broken: all("td").filter(cell => cell.style.textAlign == "right" && lines(cell) > 1).length,
    lost: all("a").filter(link => !page.querySelector(link.getAttribute("href"))).length,
  };
}));
"""


def read_sections(path):
    return dict(re.findall(r"<h2>(.*?)</h2>(.*?)</section>", path.read_text("utf-8"), re.DOTALL))


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def test_report_starts_with_findings_and_uses_labels(tmp_path):
    m, labels = tr.lm("dist ~ poly(speed, 2)", CARS), {"dist": "distance (ft)", "speed": "pace (mph)"}
    path = tr.report(m, tmp_path / "page.html", labels=labels)
    actual = read_sections(path)
    assert list(actual)[:4] == ["Findings", "Checks", "Method", "Estimates"]
    assert extract_text(path.read_text("utf-8")).count("How distance (ft) varies with pace (mph)") == 2
    assert all(
        sentence in extract_text(actual["Findings"])
        for _, sentences in tr.interpret(m, labels=labels).paragraphs
        for sentence in sentences
    )
    assert not re.search(r"\b(dist|speed)\b", extract_text(actual["Findings"] + actual["Checks"] + actual["Estimates"]))
    assert [body.count("<img") for body in actual.values()] == [1, 2, 0, 0, 0, 0, 1, 0, 1]
    assert set(re.findall(r'(?:src|href)="(#|[^:"]*)', path.read_text("utf-8"))) == {"#", "data"}
    assert os.listdir(tmp_path) == ["page.html"]


KINDS = {
    "clustered": (lambda: tr.lm("hwy ~ displ", MPG, cluster="manufacturer"), "clustered (CR2) by manufacturer"),
    "binomial": (lambda: tr.glm("I(hwy > 25) ~ displ", MPG, "binomial"), "odds"),
    "poisson": (lambda: tr.glm("dist ~ log(speed)", CARS, "poisson"), "poisson family"),
    "segmented": (lambda: tr.segmented(tr.lm("hwy ~ displ", MPG), "displ"), "Estimated breakpoint in displ: 4.82"),
    "mixed": (lambda: tr.lmer("log(hwy) ~ displ + (1 | model)", MPG), "dependence within each level of model"),
    "absorbed": (lambda: tr.lm("log(hwy) ~ displ | model", MPG), "A separate level for each model"),
}


@pytest.mark.parametrize(("fit", "expected"), KINDS.values(), ids=KINDS)
def test_report_contains_no_code_for_any_model_kind(fit, expected, tmp_path):
    text = extract_text(tr.report(fit(), tmp_path / "page.html").read_text("utf-8"))
    assert expected in text and "Left out" not in text
    assert not re.findall(rf"\b(?:{'|'.join(tr.__all__)})\(|\w=|\.to_|\bMPG\b|\bCARS\b", text)


def test_findings_include_caution_for_failed_check(tmp_path):
    misspecified, correct = tr.lm("hwy ~ displ", MPG), tr.lm("sqrt(dist) ~ speed", CARS)
    actual = [
        read_sections(tr.report(m, tmp_path / "page.html", sections="findings"))["Findings"]
        for m in (misspecified, correct)
    ]
    assert "misses a bend" in actual[0] and "lower" not in actual[0] and "misses a bend" not in actual[1]


def read_text(model, path, sections):
    return extract_text(tr.report(model, path / "page.html", sections=sections).read_text("utf-8"))


def make_instrumented(strength):
    rng = np.random.default_rng(4)
    z, u, e = rng.normal(size=(3, 200))
    return {"z": z, "x": strength * z + u, "y": strength * z - 2 * u + e / 4}


@pytest.mark.parametrize("is_skewed", [False, True])
def test_calibrated_band_is_drawn_if_normal_interval_fails_its_checks(is_skewed, tmp_path, monkeypatch, inspector):
    rng, figures = np.random.default_rng(1), []
    x = rng.uniform(size=400)
    model = tr.lm("y ~ x", {"x": x, "y": x + (rng.exponential if is_skewed else rng.normal)(size=400)})
    monkeypatch.setattr("transreg.plots.page.to_png", lambda figure, dpi: figures.append(figure) or b"")
    assert ("95% calibrated prediction intervals" in read_text(model, tmp_path, "findings")) == is_skewed
    assert len(figures) == 1 + is_skewed
    if is_skewed:
        grid = inspector.get_line(figures[1].axes[0], "fit")[0]
        expected = tr.predict(model, {"x": grid}, interval="prediction", method="calibrated")
        np.testing.assert_allclose(inspector.get_curve(figures[1].axes[0], grid), expected.T)


def test_curves_of_findings_share_limits(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr("transreg.plots.page.to_png", lambda plot, dpi: limits.append(plot.axes[0].get_ylim()) or b"")
    model = tr.lm("sqrt(dist) ~ speed + noise", CARS.assign(noise=np.sin(2.0 * CARS.index) * 1.234567))
    text = read_text(model, tmp_path, "findings")
    assert len(limits) == 2 and limits[0] == limits[1]
    assert re.search(r"Where not shown, noise = -?0(\.\d{1,4})?\. ", text)


def test_instrumented_report_has_one_interval_and_no_share_of_variance(tmp_path):
    model = tr.lm("y ~ 1 | x ~ z", make_instrumented(0.5))
    text, (low, high) = read_text(model, tmp_path, None), tr.confint(model, method="anderson-rubin").loc["x"]
    assert tr.glance(model).r_squared[0] < 0 and "accounts for" not in text and "Left out" not in text
    assert f"[{low:.3f}, {high:.3f}]" in text and "whether the instruments are valid" in text


def test_weak_instruments_give_no_bounded_band(tmp_path):
    text = read_text(tr.lm("y ~ 1 | x ~ z", make_instrumented(0.0)), tmp_path, ["findings", "estimates"])
    assert "too weak to bound" in text and "Fitted means" not in text and "[-Inf, Inf]" in text


def test_estimates_note_applies_only_to_interactions(tmp_path):
    texts = [read_text(tr.lm(f"hwy ~ displ {sign} drv", MPG), tmp_path, "estimates") for sign in "*+"]
    assert ["the other variable is zero" in text for text in texts] == [True, False]


def test_title_sections_and_vcov_arguments(tmp_path):
    m = tr.lm("dist ~ speed", CARS)
    path = tr.report(m, tmp_path / "page.html", title="Brakes <b>", sections=["estimates", "Method"], vcov="HC3")
    actual = read_sections(path)
    assert list(actual) == ["Estimates", "Method"] and "<h1>Brakes &lt;b&gt;</h1>" in path.read_text("utf-8")
    assert all("HC3" in body for body in actual.values())
    assert "[3.073, 4.792" in actual["Estimates"]  # from sandwich and lmtest
    with pytest.raises(tr.TransregError, match="Did you mean findings"):
        tr.report(m, path, sections="finding")


@pytest.mark.parametrize("search", [tr.step, lambda m: tr.suggest(m).best])
def test_a_formula_from_a_search_is_disclosed(search, tmp_path):
    m = search(tr.lm("hwy ~ displ + noise", MPG.assign(noise=MPG.index % 2)))
    assert "these same data" in read_sections(tr.report(m, tmp_path / "page.html", sections="findings"))["Findings"]


def test_inapplicable_section_states_reason(tmp_path):
    with warnings.catch_warnings(action="ignore", category=tr.TransregWarning):
        m = tr.lm("I(0 * dist) ~ 1", CARS)
    actual = read_sections(tr.report(m, tmp_path / "page.html"))
    assert "Warning: the response is constant" in "".join(actual.values())
    assert "no predictor" in actual["Findings"]
    assert "the fit is perfect" in actual["Checks"]
    assert "Box-Cox power" not in actual
    assert "Left out" in read_sections(tr.report(m, tmp_path / "page.html", sections="boxcox"))["Box-Cox power"]


@pytest.mark.parametrize(
    ("left", "variable", "family"), [("I(dist - 20)",) * 2 + ("yeojohnson",), ("log(dist)", "dist", "boxcox")]
)
def test_boxcox_section_uses_untransformed_response_of_any_sign(left, variable, family, tmp_path):
    (power,) = read_sections(tr.report(tr.lm(f"{left} ~ 1", CARS), tmp_path / "page.html", sections="boxcox")).values()
    expected = tr.boxcox(tr.lm(f"{variable} ~ 1", CARS), family).to_html()
    assert re.findall("<tbody>.*?</tbody>", power, re.DOTALL) == re.findall("<tbody>.*?</tbody>", expected, re.DOTALL)


def test_loaded_model_reports_sections_that_need_no_data(tmp_path):
    tr.save(tr.lm("log(dist) ~ log(speed)", CARS), tmp_path / "m.json")
    actual = read_sections(tr.report(tr.load(tmp_path / "m.json"), tmp_path / "page.html"))
    assert "16.5% higher" in actual["Findings"]
    assert "the fitted rows" in actual["Checks"] and "load(" not in actual["Checks"]


def test_changed_data_raises_and_preserves_existing_file(tmp_path):
    CARS.to_parquet(data := tmp_path / "cars.parquet")
    m = tr.lm("dist ~ speed", data)
    CARS[:20].to_parquet(data)
    (page := tmp_path / "page.html").write_text("old")
    with pytest.raises(tr.TransregError, match=r"cars\.parquet"):
        tr.report(m, page)
    assert (page.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["cars.parquet", "page.html"])


def test_rejects_unwritable_path(tmp_path):
    m = tr.lm("dist ~ 1", CARS)
    with pytest.raises(tr.TransregError, match="must name a file"):
        tr.report(m, None)
    with pytest.raises(tr.TransregError, match="cannot write"):
        tr.report(m, tmp_path / "absent" / "page.html")


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_browser_layout_at_desktop_and_mobile_widths(tmp_path, special_names):
    small, m = (tr.lm(f"`<i>$y_$` ~ `速度 $^$` {sign} `_g`", special_names) for sign in "+*")
    tables = tr.summary(m), tr.anova(small, m), tr.compare(small, m), tr.summary(tr.lm("dist ~ speed", CARS))
    pages = tr.report(m, tmp_path / "page.html").read_text("utf-8"), "".join(table.to_html() for table in tables)
    frames = (
        f'<iframe width={width} srcdoc="{html.escape(page)}"></iframe>' for page in pages for width in (1200, 360)
    )
    outer = tmp_path / "outer.html"
    outer.write_text(f'<!DOCTYPE html><meta charset="utf-8"><script>{MEASURE}</script>{"".join(frames)}', "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'new'}", "--dump-dom", outer.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    results = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    # The predictor that two rows decide has no plot.
    assert [len(result["images"]) for result in results] == [5, 5, 0, 0]
    for result in results:
        assert (result["overflow"], result["injected"], result["lost"], result["broken"]) == (0, 0, 0, 0)
        assert result["tables"] >= 4
        assert all(width > 500 for width in result["images"])
        assert all(name in result["text"] for name in ("<script>a()</script>", "<i>$y_$", "東京"))


@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_warnings_with_code_like_names_are_preserved(tmp_path):
    rng = np.random.default_rng(0)
    data = {"m": rng.uniform(1, 9, 40), "g": np.repeat(["n=1", "n=2"], 20), "firm": np.repeat(range(8), 5)}
    model = tr.lm("log(m) ~ g + x | firm", data | {"x": rng.normal(size=40)})
    text = tr.report(model, tmp_path / "page.html", sections=["findings", "estimates", "tests"]).read_text("utf-8")
    assert "no coefficient can be estimated for gn=2" in text
    assert "Response: log(m)" in text
    assert "The fit against x" in text
    assert "The fit against g" not in text


def test_no_medians_are_drawn_where_the_findings_give_none(tmp_path):
    model = tr.lm("log1p(visits) ~ age", {"visits": [0, 0, 1, 3, 2, 8, 0, 5], "age": range(8)})
    assert "medians" not in tr.report(model, tmp_path / "r.html", sections="findings").read_text("utf-8")


@pytest.mark.filterwarnings("ignore::transreg.TransregWarning")
def test_subtitle_counts_rows_of_dropped_groups(tmp_path):
    data = {"y": [0, 1, 0, 1, 1, 0, 1, 1, 1, None], "x": [1, 2, 3, 1, 3, 2, 1, 2, 3, 4], "g": list("aaabbbcccc")}
    text = tr.report(tr.glm("y ~ x | g", data, "binomial"), tmp_path / "r.html", sections="method").read_text("utf-8")
    assert "From 6 observations, after leaving out 1 with missing values and 3 in groups whose outcome" in text


def test_control_characters_are_escaped(tmp_path):
    data = CARS.assign(g=np.resize(["a", "b\x1b[2J", "c\x00\x85"], 50))
    path = tr.report(tr.lm("dist ~ g", data), tmp_path / "r.html", title="x\x07", sections=["findings", "estimates"])
    text = path.read_text("utf-8")
    assert r"b\033[2J" in text and r"<h1>x\a</h1>" in text
    assert {character for character in text if unicodedata.category(character) == "Cc"} == {"\n"}


def test_warning_from_another_thread_is_emitted_and_not_reported(tmp_path, monkeypatch):
    def warn_in_thread_then_summarise(model):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(tr.lm, "dist ~ speed + other_client", CARS.assign(other_client=2 * CARS.speed)).result()
        return tr.summary(model)

    monkeypatch.setattr("transreg.plots.report.summary", warn_in_thread_then_summarise)
    with pytest.warns(tr.TransregWarning, match="other_client"):
        path = tr.report(tr.lm("dist ~ speed", CARS), tmp_path / "r.html", sections="summary")
    assert "other_client" not in path.read_text("utf-8")
