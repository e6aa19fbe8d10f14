"""The envelope of a saved model: strict JSON with a format version and a checksum, written atomically."""

import hashlib
import json
from typing import Any

from transreg.errors import TransregError
from transreg.saving.records import decode_non_finite
from transreg.sources.writing import as_path, write_atomically

FORMAT = "transreg model"
VERSION = 3

_PREFIX_BYTES = 4096  # read first, so that a large file of another format is rejected without reading it all
_MAX_LINE_LENGTH = 110  # characters: a longer object, or list of containers, gets a line for each item


def write_file(model: dict[str, Any], path: object) -> None:
    """Write the JSON value `model` to `path`, inside its envelope."""
    target = as_path(path, "model.json")
    text = _format_json({"format": FORMAT, "version": VERSION, "checksum": compute_checksum(model), "model": model})
    write_atomically(target, f"{text}\n".encode("ascii"))


def read_file(path: object) -> tuple[int, Any]:
    """Return the format version and the `model` of the file at `path`, after verifying its checksum."""
    target = as_path(path, "model.json")
    wrong_format_error = TransregError(
        f"{target} is not a saved model. Make one with save(model, path) or transreg fit --save."
    )
    try:
        with target.open("rb") as file:
            content = file.read(_PREFIX_BYTES).removeprefix(b"\xef\xbb\xbf")
            if content.lstrip()[:1] not in (b"{", b""):
                raise wrong_format_error
            content += file.read()
    except OSError as error:
        raise TransregError(f"cannot read {target}: {error.strerror or error}.") from None
    try:
        document = json.loads(content.decode(), object_pairs_hook=_build_unique_dict)
        checksum = compute_checksum(document.get("model"))
    except ValueError, RecursionError:
        raise TransregError(
            f"{target} is not complete, valid JSON. It may have been cut off or damaged. Copy or save it again."
        ) from None
    if document.get("format") != FORMAT:
        raise wrong_format_error
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise TransregError(
            f"{target} has format version {version!r:.20}, which is newer than the version {VERSION} that this release "
            "reads. Upgrade transreg."
        )
    if (type(version), document.get("checksum"), len(document)) != (int, checksum, 4) or version < 1:
        raise TransregError(
            f"{target} has been edited or damaged since it was saved: it does not match its checksum. "
            "Copy or save it again."
        )
    return version, parse_json(content.decode()).get("model")


def parse_json(text: str) -> Any:
    return json.loads(text, object_hook=decode_non_finite)


def compute_checksum(model: object) -> str:
    """Return the SHA-256 of the canonical JSON of `model`, which does not depend on whitespace or key order."""
    canonical = json.dumps(model, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode("ascii")).hexdigest()


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return result


def _format_json(value: Any, indent: str = "") -> str:
    """Return `value` as readable JSON, in which a short value or a list of scalars stays on one line."""
    line, item_indent = json.dumps(value, allow_nan=False), f"{indent} "
    if len(line) > _MAX_LINE_LENGTH and isinstance(value, dict):
        items = (f"{item_indent}{json.dumps(key)}: {_format_json(item, item_indent)}" for key, item in value.items())
    elif len(line) > _MAX_LINE_LENGTH and isinstance(value, list) and isinstance(value[0], list | dict):
        items = (item_indent + _format_json(item, item_indent) for item in value)
    else:
        return line
    return "\n".join((line[0], ",\n".join(items), indent + line[-1]))
