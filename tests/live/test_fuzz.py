"""A quick seeded run of the fuzzer, in a process of its own because it caps its memory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import list_public_verbs

from .fuzz_verbs import VERBS


def test_every_public_verb_is_fuzzed():
    assert {verb.split()[0] for verb in VERBS} == list_public_verbs()


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_fuzzed_formula_gives_result_or_transreg_error():
    command = [sys.executable, "-m", "tests.live.fuzz", "1000"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    fitted, refused = re.match(r"(\d+) fitted, (\d+) refused", process.stdout).groups()
    assert min(int(fitted), int(refused)) > 50
