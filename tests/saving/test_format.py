"""This release writes exactly the keys that the fixture files of its format version have."""

import dataclasses
import json
from functools import cache
from pathlib import Path

import pytest

import transreg as tr
from helpers import assert_close
from transreg.saving import records
from transreg.saving.expressions import get_built_in_transforms, is_built_in
from transreg.saving.file import VERSION
from transreg.saving.transforms import TRANSFORM_RECORDS
from transreg.saving.user_code import iter_subclasses
from transreg.transforms import EnvFunction

pytestmark = pytest.mark.filterwarnings("ignore::transreg.TransregWarning")

# Each version after 2 only adds records and keys, so its directory has only the files that show them.
CURRENT_VERSION_FILES = sorted((Path(__file__).parents[1] / "fixtures/saved").glob(f"v[2-{VERSION}]/**/*.json"))


def read_document(path):
    return json.loads(path.read_text())["model"]


def iter_objects(value, key_path=()):
    """Yield every JSON object within `value`, with the keys that lead to it."""
    if isinstance(value, dict):
        yield key_path, value
        for key, item in value.items():
            yield from iter_objects(item, (*key_path, key))
    elif isinstance(value, list):
        for item in value:
            yield from iter_objects(item, key_path)


def collect_keys(path):
    return {(key_path, frozenset(item)) for key_path, item in iter_objects(read_document(path))}


@cache
def collect_released_keys():
    return set().union(*map(collect_keys, CURRENT_VERSION_FILES))


def select_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks: early version 2 files omit some that have defaults."""
    if isinstance(expected, dict):
        return {key: select_keys(actual[key], item) for key, item in expected.items()}
    if isinstance(expected, list):
        return [select_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def test_loaded_file_is_written_back_with_the_same_keys_and_values(version_2_file, saved, path):
    tr.save(tr.load(version_2_file, env={"soften": saved.soften}), path)
    actual, expected = read_document(path), read_document(version_2_file)
    # The coefficients are solved for again, so they agree only to rounding error.
    coefficients = [dict(document.pop("coefficients", [])) for document in (actual, expected)]
    assert list(coefficients[0]) == list(coefficients[1])
    assert_close(*([x for x in side.values() if isinstance(x, float)] for side in coefficients), rtol=1e-7, atol=1e-12)
    assert select_keys(actual, expected) == expected
    assert collect_keys(path) <= collect_released_keys()


def test_new_fit_is_written_with_released_keys(name, saved, path):
    tr.save(saved.fit_case(name), path)
    assert collect_keys(path) <= collect_released_keys()


def test_fixture_files_cover_every_record():
    key_sets = {keys - {"step", "inputs"} for _, keys in collect_released_keys()}
    for record_type in iter_subclasses(records.Record):
        if not record_type.__subclasses__():
            keys = {*record_type.__struct_fields__, record_type.__struct_config__.tag_field} - {None, "step", "inputs"}
            assert keys in key_sets, record_type


def test_fixture_files_cover_every_built_in_transform():
    tags = {
        item.get("step")
        for path in CURRENT_VERSION_FILES
        for _, item in iter_objects(read_document(path))
        if "step" in item and "std_error" not in item
    }
    assert tags == {*get_built_in_transforms(), "registered"}


def test_every_built_in_transform_has_a_distinct_tag_and_a_record_of_all_its_fields():
    transform_types = [*filter(is_built_in, iter_subclasses(tr.Transform))]
    assert len(transform_types) == len(get_built_in_transforms())
    for transform_type in set(transform_types) - {EnvFunction}:
        record_type = TRANSFORM_RECORDS.get(transform_type, records.Record)
        assert len(record_type.__struct_fields__) == sum(field.init for field in dataclasses.fields(transform_type))


def test_type_in_memory_cannot_be_written_without_a_record():
    with pytest.raises(TypeError, match="Record"):
        records.to_json_value(tr.newey_west(lag=1))
