"""A cache of parsed batches, so that all passes over a file share one parse."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from itertools import pairwise

from transreg.columns import Factor, Text
from transreg.errors import DataError
from transreg.sources.files.batch import FileBatch

MAX_MEMORY_BYTES = 2**26  # a larger spool moves to disk, and all spools together hold about twice this in memory
BYTES_PER_VALUE = 8
_BYTES_PER_LABEL = 64  # a short Python string
_MIN_CAPACITY_FRACTION = 1 / 64  # of MAX_MEMORY_BYTES, so that a small file never needs the disk
_LIVE_SPOOLS: weakref.WeakValueDictionary[int, Spool] = weakref.WeakValueDictionary()


class Spool:
    """Batches in order: in memory up to `capacity_bytes`, and beyond that in an anonymous temporary file."""

    def __init__(self) -> None:
        self._memory_batches: list[FileBatch] = []
        self._file_offsets, self._lock = [0], threading.Lock()
        used_bytes = sum(spool.memory_bytes for reference in _LIVE_SPOOLS.valuerefs() if (spool := reference()))
        available_bytes = min(MAX_MEMORY_BYTES, 2 * MAX_MEMORY_BYTES - used_bytes)
        self.memory_bytes: int = 0
        self.capacity_bytes: float = max(available_bytes, _MIN_CAPACITY_FRACTION * MAX_MEMORY_BYTES)
        _LIVE_SPOOLS[id(self)] = self

    def append_batch(self, batch: FileBatch) -> None:
        self._memory_batches.append(batch)
        label_count = sum(len(value.labels) for value in batch.columns.values() if isinstance(value, Text | Factor))
        self.memory_bytes += BYTES_PER_VALUE * batch.size * len(batch.columns) + _BYTES_PER_LABEL * label_count
        is_on_disk = len(self._file_offsets) > 1
        if self.memory_bytes <= self.capacity_bytes and not is_on_disk:
            return
        try:
            if not is_on_disk:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed when the spool is collected)
                weakref.finalize(self, self._file.close)
            for pending in self._memory_batches:
                self._file_offsets.append(self._file_offsets[-1] + self._file.write(pickle.dumps(pending, protocol=5)))
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"{batch.file_name} could not be cached in a temporary file: {error.strerror}. "
                "Set TMPDIR to a directory with more free space, or convert the data to Parquet, which needs none."
            ) from error
        self._memory_batches, self.memory_bytes = [], 0

    def __iter__(self) -> Iterator[FileBatch]:
        yield from self._memory_batches
        for start, end in pairwise(self._file_offsets):
            with self._lock:
                self._file.seek(start)
                payload = self._file.read(end - start)
            yield pickle.loads(payload)  # written by this object, to a file that no other process can open
