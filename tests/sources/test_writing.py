"""Atomic replacement of an output file."""

import pytest

import transreg as tr


def test_save_does_not_replace_read_only_file(tmp_path):
    path = tmp_path / "model.json"
    path.write_text("original")
    path.chmod(0o444)
    with pytest.raises(tr.TransregError, match="read-only"):
        tr.save(tr.lm("dist ~ speed", tr.datasets.load("cars")), path)
    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]
