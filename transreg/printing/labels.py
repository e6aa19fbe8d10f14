"""Display labels for data columns, from a verb's `labels` argument."""

import re
from collections.abc import Iterable, Mapping

from transreg.errors import TransregError, suggest_name

Labels = Mapping[str, str]

# A string literal, a back-quoted name, or an unquoted name that is not a function call.
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|`((?:\\.|[^`\\])*)`|([\w.]++)(?!\()')
_TITLE_VARIABLE = re.compile(r"( by | and | in (?!the order))(.+?)(?= \(\d|$)")


def check_labels(labels: object, known_names: Iterable[str] = ()) -> dict[str, str]:
    """Return `labels` as a validated dict.

    One dict may serve many models, so a key need not be in `known_names`. A single unknown key that resembles a known
    name is reported as a typo.

    >>> check_labels({"wgae": "weekly wage"}, ["wage", "age"])
    Traceback (most recent call last):
    transreg.errors.TransregError: labels names nothing in the model. There is no wgae. Did you mean wage?
    """
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not all(isinstance(text, str) for pair in labels.items() for text in pair):
        raise TransregError('labels must be a dict from names to text, as in {"wage": "weekly wage ($)"}.')
    if len(labels) == 1 and not labels.keys() & (names := set(known_names)):
        (key,) = labels
        if suggestion := suggest_name(key, names):
            raise TransregError(f"labels names nothing in the model. There is no {key}.{suggestion}")
    return dict(labels)


def apply_labels(expression: str, labels: Labels) -> str:
    """Return the label of `expression` if it has one, or else `expression` with each column replaced by its label.

    >>> apply_labels('log(wage) + I(`my g` == "wage")', {"wage": "pay ($)", "my g": "group", "log": "unused"})
    'log(pay ($)) + I(group == "wage")'
    """
    if expression in labels:
        return labels[expression]
    return _TOKEN.sub(lambda match: labels.get(match[1] or match[2], match[0]), expression)


def relabel_covariance_title(title: str, labels: Labels) -> str:
    """Return a covariance's `title` with its cluster or time variables replaced by their labels.

    >>> title = "clustered (HC1) by id (60 clusters) and t (9 clusters)"
    >>> relabel_covariance_title(title, {"id": "firm", "by": "unused"})
    'clustered (HC1) by firm (60 clusters) and t (9 clusters)'
    """
    return _TITLE_VARIABLE.sub(lambda match: match[1] + apply_labels(match[2], labels), title)
