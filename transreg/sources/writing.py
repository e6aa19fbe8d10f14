"""Atomic file writes."""

import os
import secrets
import shutil
import stat
from pathlib import Path

from transreg.errors import TransregError

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def as_path(path: object, example: str) -> Path:
    """Return the user's `path` with `~` expanded. `example` is a file name for the error message."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise TransregError(f'the path must name a file, such as "{example}", not {path!r:.40}.')
    return Path(os.path.expanduser(os.fsdecode(path)))


def write_atomically(target: Path, content: bytes) -> None:
    """Write `content` to `target` atomically.

    An existing file keeps its permissions, and a symbolic link is followed.
    """
    try:
        _replace_file(Path(os.path.realpath(target)), content)
    except OSError as error:
        raise TransregError(f"cannot write {target}: {error.strerror or error}.") from None


def _replace_file(target: Path, content: bytes) -> None:
    if target.exists() and not target.is_file():
        raise OSError("it is a directory or a device, not a file")
    # os.replace needs permission only on the directory. The mode is tested too, because os.access is true for root.
    if target.exists() and not (target.stat().st_mode & _WRITE_BITS and os.access(target, os.W_OK)):
        raise OSError("it is read-only. Make it writable, or choose another path")
    temporary_path = target.with_name(f".transreg-{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
