"""Scheduling of computations that need passes over the rows, so that any number of them share each pass.

Such a computation, a learner, is a generator. It yields requests for summaries, receives the summaries after the pass,
and returns its result. It is independent of whether the rows come from a frame, a file or a cluster.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from transreg.public import public


class Statistic[S](Protocol):
    """A mergeable summary: merging the summaries of two blocks gives the summary of their concatenation."""

    def summarise(self, value: Any, /) -> S: ...

    def merge(self, first: S, second: S, /) -> S: ...


Request = tuple[Statistic[Any], Any]
type PassGenerator[T] = Generator[list[Request], list[Any], T]


@public
def measure[S](statistic: Statistic[S], argument: object) -> PassGenerator[S]:
    """Return the `statistic` of all rows of `argument`. Use it with `yield from` in a transform that you `register`.

    >>> from transreg import model_matrix, register
    >>> class Positives:
    ...     def summarise(self, values):
    ...         return float((values > 0).sum())
    ...
    ...     def merge(self, first, second):
    ...         return first + second
    >>> @register("positives")
    ... def positives(x):
    ...     return (yield from measure(Positives(), x))
    >>> model_matrix("~ I(x / positives(x)) - 1", {"x": [-1, 4, 6]}).to_numpy().ravel().tolist()
    [-0.5, 2.0, 3.0]
    """
    (summary,) = yield [(statistic, argument)]
    return summary  # type: ignore[no-any-return]


def run_concurrently[T](learners: Iterable[PassGenerator[T]]) -> PassGenerator[list[T]]:
    """Return the results of `learners`, advanced in lockstep so that they take as many passes as the longest."""
    active = dict(enumerate(learners))
    results: list[Any] = [None] * len(active)
    replies: dict[int, Any] = {}
    while True:
        pending: dict[int, list[Request]] = {}
        for index, learner in active.items():
            try:
                pending[index] = learner.send(replies.get(index))  # type: ignore[arg-type]
            except StopIteration as stop:
                results[index] = stop.value
        if not pending:
            return results
        active = {index: active[index] for index in pending}
        summaries = iter((yield [request for requests in pending.values() for request in requests]))
        replies = {index: [next(summaries) for _ in requests] for index, requests in pending.items()}


def run_passes[T](
    learner: PassGenerator[T], reduce: Callable[[Any, Any], Any], evaluate: Callable[[Any, Any], Any]
) -> T:
    """Run `learner` to completion and return its result.

    `reduce(summarise, merge)` makes one pass, and `evaluate(argument, block)` returns a requested argument's values.
    """
    summaries: Any = None
    while True:
        try:
            requests = learner.send(summaries)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        summaries = _run_pass(requests, reduce, evaluate)


def _run_pass(requests: list[Request], reduce: Callable[[Any, Any], Any], evaluate: Callable[[Any, Any], Any]) -> Any:
    def summarise(block: Any) -> list[Any]:
        return [statistic.summarise(evaluate(argument, block)) for statistic, argument in requests]

    def merge(first: list[Any], second: list[Any]) -> list[Any]:
        return [statistic.merge(a, b) for (statistic, _), a, b in zip(requests, first, second, strict=True)]

    return reduce(summarise, merge)
