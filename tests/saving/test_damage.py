"""Whatever a file holds, loading and using it gives a result or a TransregError.

TRANSREG_FUZZ sets how many edits are tried on each fixture file.
"""

import json
import os
import pickle
import random
import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

import transreg as tr

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/saved/v1"
TEXT = (VERSION_1_DIRECTORY / "curves.json").read_text()
EDIT_COUNT = int(os.environ.get("TRANSREG_FUZZ", 16))
EDGE_VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 99, 10_000, 2**53, 10**30, 0.0, 0.5, -1.0, 1e308, -1e308, 5e-324),
    *("", "x", "g", "~", "\ud800", "__import__('os')", [], [[]], {}, {"number": "NaN"}, {"number": "Inf"}),
]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cut off"),
        (TEXT[:-5], "cut off"),
        (TEXT[: len(TEXT) // 2], "cut off"),
        (TEXT.replace('"total": 90', '"total": NaN'), "valid JSON"),
        (TEXT.replace('"total": 90', '"total": 1, "total": 90'), "valid JSON"),
        ('{"a": ' + "[" * 100_000, "valid JSON"),
        (TEXT.replace('"total": 90', '"total": 91'), "edited"),
        (TEXT.replace('"version": 1', '"version": true'), "edited"),
        (TEXT.replace('"version": 1', '"version": 1, "note": 0'), "edited"),
        (TEXT.replace('"version": 1', '"version": 4'), "version 4.*Upgrade"),
        ("{}", "not a saved model"),
        ("[1]", "not a saved model"),
        ("x,y\n1,2\n", "not a saved model"),
        (pickle.dumps({}).decode("latin-1"), "not a saved model"),
    ],
    ids=lambda value: ascii(value[:18]),
)
def test_invalid_file_raises_error_naming_the_cause(content, message, path):
    path.write_bytes(content.encode("latin-1"))
    with pytest.raises(tr.TransregError, match=message):
        tr.load(path)


def test_checksum_ignores_whitespace_and_key_order(path):
    path.write_text(json.dumps(json.loads(TEXT), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert tr.nobs(tr.load(path)) == 90


def test_checksum_detects_every_changed_byte(path):
    generator, expected = random.Random(0), json.loads(TEXT)
    for _ in range(300):
        content = bytearray(TEXT.encode())
        content[generator.randrange(len(content))] = generator.choice(b'0159-.e,"[]{} a\xff\0')
        path.write_bytes(content)
        with suppress(tr.TransregError):
            tr.load(path)
            assert json.loads(content) == expected


def iter_locations(value, key_path=()):
    """Yield (container, key, key path) throughout `value`. Of a long list of numbers, yield only the ends."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if isinstance(value, list) and len(value) > 2 and not isinstance(value[0], dict):
        keys = 0, len(value) - 1
    for key in keys:
        yield value, key, (*key_path, key)
        yield from iter_locations(value[key], (*key_path, key))


def edit_document(model, generator):
    locations = list(iter_locations(model))
    container, key, key_path = generator.choice(locations)
    old, choice = container[key], generator.random()
    if choice < 0.35:
        container[key] = json.loads(json.dumps(generator.choice(EDGE_VALUES)))
    elif choice < 0.45:
        del container[key]
    elif choice < 0.55 and isinstance(container, list):
        container.insert(generator.randrange(len(container)), json.loads(json.dumps(old)))
    elif choice < 0.7 and isinstance(old, int | float):
        container[key] = not old if isinstance(old, bool) else generator.choice((old + 1, old - 1, -old, old * 0))
    else:  # a value from a similar location is the likeliest to get past a check
        similar = [
            h[k] for h, k, t in locations if type(h[k]) is type(old) and (k == key or t[-2:-1] == key_path[-2:-1])
        ]
        container[key] = json.loads(json.dumps(generator.choice(similar)))
    return key_path


def iter_operations(model, data):
    if hasattr(model, "matrix"):
        yield lambda: model.matrix(data)
        return
    yield lambda: (str(model), str(tr.summary(model)), str(tr.anova(model)), tr.glance(model), tr.confint(model))
    yield lambda: tr.predict(model, data, interval="prediction", scale="original")
    yield lambda: tr.predict(model, data, interval="confidence", scale="original", target="mean")
    yield lambda: tr.predict(model, data, type="terms")
    yield lambda: str(tr.anova(model, type=3))
    if len(model.formula) < 200:  # the jagged curves of the longest take a while to describe
        yield lambda: str(tr.interpret(model))


def test_edited_document_with_valid_checksum_raises_only_transreg_errors(any_file, saved, write_document, capfd):
    data = saved.load_mpg() if any_file.parent.name in ("kinds", "records") else saved.build_data()
    generator, version, rejected_count = random.Random(any_file.stem), json.loads(any_file.read_text())["version"], 0
    for _ in range(EDIT_COUNT):
        document = json.loads(any_file.read_text())["model"]
        key_paths = [edit_document(document, generator) for _ in range(generator.choice((1, 1, 1, 2)))]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = tr.load(
                    write_document(document, version),
                    data if generator.random() < 0.1 else None,
                    {"soften": saved.soften},
                )
                for operation in iter_operations(model, data):
                    with suppress(tr.TransregError):
                        operation()
        except tr.TransregError:
            rejected_count += 1
        except Exception as error:
            error.add_note(f"after editing {key_paths}")
            raise
    assert EDIT_COUNT / 4 < rejected_count < EDIT_COUNT
    assert capfd.readouterr() == ("", "")  # LAPACK prints when it is given a bad shape


COLUMN = {"step": "column", "name": "x"}
PAIR = {"step": "factor", "inputs": 1, "name": "", "values": [], "codes": [], "levels": ["a" * 999, "b" * 999]}
PAIR |= {"ordered": False, "strict": False, "missing_code": -1}
CROSSED = {"step": "interaction", "inputs": 16, "levels": [PAIR["levels"]] * 16, "separator": ".", "lexical": False}
POWERS = {"step": "raw_poly", "inputs": 1, "degree": 100}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([COLUMN, COLUMN, {"step": "function", "inputs": 2, "name": "log"}], "is inconsistent with"),
        ([COLUMN, *[{"step": "function", "inputs": 1, "name": "abs"}] * 5000], "too deeply"),
        (
            [*[COLUMN, POWERS] * 9, {"step": "poly_products", "inputs": 9, "variables": 9, "degree": 100}],
            "is inconsistent with",
        ),
        ([*[COLUMN, PAIR] * 16, CROSSED], "is inconsistent with"),
    ],
)
def test_small_file_cannot_allocate_much_memory(steps, message, write_document):
    document = json.loads(TEXT)["model"]
    document["design"]["variables"][0]["steps"] = steps
    tracemalloc.start()
    try:
        with pytest.raises(tr.TransregError, match=message):
            tr.load(write_document(document, 1))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_wrong_error_count_of_calibration_raises_transreg_error(path, write_document):
    tr.save(tr.lm("sqrt(dist) ~ speed", tr.datasets.load("cars")), path)
    document = json.loads(path.read_text())["model"]
    curvature = document["calibrations"][0]["curvature"]
    row_count, column_count = curvature["shape"]
    curvature.update(shape=[row_count, column_count + 1], values=[0.0] * row_count * (column_count + 1))
    model = tr.load(write_document(document))
    with pytest.raises(tr.TransregError, match="errors of the mean are inconsistent"):
        tr.predict(model, {"speed": [10]}, scale="original", target="mean", se_fit=True)
