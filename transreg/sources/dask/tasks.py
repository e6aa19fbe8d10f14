"""One pass as a graph of Dask tasks, run by the user's configured scheduler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from transreg.errors import DataError, TransregError, import_optional
from transreg.passes.threads import merge_in_tree, serial_blas
from transreg.sources.progress import ProgressBar

# A scheduler spends about a millisecond per task, so these limit the tasks beyond one per partition.
_MERGE_FAN_IN = 8
_MAX_PROGRESS_MARKERS = 50

dask = import_optional("dask", "dask", "a Dask frame")


def build_task(function: Callable[..., Any], *inputs: Any) -> Any:
    return dask.delayed(function, name="transreg", pure=False, traverse=False)(*inputs)


def run_task(root: Any) -> Any:
    """Return the result of the task `root`. An exception in the user's part of the graph is raised as a `DataError`."""
    with _translate_errors():
        return root.compute()


def run_and_merge[S](tasks: Sequence[Any], merge: Callable[[S, S], S], sizes: Sequence[int] | None = None) -> S:
    """Run `tasks`, and return their results merged in a fixed tree. Progress is in rows if `sizes` are given."""
    root, weights = build_merge_tree(tasks, merge), sizes or [1] * len(tasks)
    client = getattr(dask.base.get_scheduler(collections=[root]), "__self__", None)
    with ProgressBar(sum(weights), "rows" if sizes else "") as progress, _translate_errors():
        compute = partial(_compute_on_cluster, client) if client else _compute_locally
        result: S = compute(root, tasks, weights, progress)
    return result


def build_merge_tree[S](tasks: Sequence[Any], merge: Callable[[S, S], S]) -> Any:
    """Return the root task of a fixed tree that combines the results of `tasks` in order with `merge`."""
    while len(tasks) > 1:
        groups = (tasks[start : start + _MERGE_FAN_IN] for start in range(0, len(tasks), _MERGE_FAN_IN))
        tasks = [build_task(partial(_merge_all, merge), *group) for group in groups]
    return tasks[0]


def _merge_all[S](merge: Callable[[S, S], S], *summaries: S) -> S:
    with serial_blas, np.errstate(all="ignore"):
        return merge_in_tree(summaries, merge)


def _compute_locally(root: Any, tasks: Sequence[Any], weights: Sequence[int], progress: ProgressBar) -> Any:
    weight_by_key = {delayed.key: share for delayed, share in zip(tasks, weights, strict=True)}

    def on_task_done(key: object, *_: object) -> None:
        if key in weight_by_key:
            progress.advance(weight_by_key[key])

    return root.compute(callbacks=[(None, None, None, on_task_done, None)])


def _compute_on_cluster(
    client: Any, root: Any, tasks: Sequence[Any], weights: Sequence[int], progress: ProgressBar
) -> Any:
    """Return the result of `root` from `client`. Progress comes from empty marker tasks that depend on some `tasks`.

    Futures of the real tasks would keep their results in memory.
    """
    distributed, step = (
        import_optional("distributed", "dask", "a Dask cluster"),
        len(tasks) // _MAX_PROGRESS_MARKERS + 1,
    )
    result, *markers = client.compute([root, *(build_task(lambda _: None, delayed) for delayed in tasks[::step])])
    weight_by_key = {marker.key: sum(weights[k * step : (k + 1) * step]) for k, marker in enumerate(markers)}
    try:
        for future in distributed.as_completed([result, *markers], loop=client.loop):
            if future.key not in weight_by_key:  # the result, or the first error in any task
                break
            progress.advance(weight_by_key[future.key])
            future.release()
        return result.result()
    finally:
        client.cancel([result, *markers])  # stops the remaining tasks after an error or Ctrl-C


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except TransregError, Warning:
        raise
    except Exception as error:
        raise DataError(f"Dask could not compute the data. {type(error).__name__}: {error}") from error
