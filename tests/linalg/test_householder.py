import ctypes

import pytest

from transreg.linalg.householder import parse_integer_type

DECLARED = "void (I *, I *, I *, I *, double *, I *, double *, I *, double *, I *, double *, I *)"


def test_unsupported_dtpqrt_signature_raises_import_error():
    assert parse_integer_type(DECLARED.replace("I", "int")) is ctypes.c_int
    assert parse_integer_type(DECLARED.replace("I", "int64_t")) is ctypes.c_int64
    for other in (DECLARED.replace("double", "float"), DECLARED.replace("I *, ", "", 1)):
        with pytest.raises(ImportError, match="dtpqrt"):
            parse_integer_type(other.replace("I", "int"))
