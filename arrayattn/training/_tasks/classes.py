"""What the two classifiers share: the list of classes, and accuracy."""

import warnings
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from arrayattn.training._data import Array, Images, Labels, Series
from arrayattn.training._errors import InputError
from arrayattn.training._model import Metrics, NamedColumns

Classes = Annotated[Labels, Field(min_length=2)]


class Prediction(NamedTuple):
    """What a classifier predicts. In a regression there are numbers, and no classes."""

    labels: Labels  # the likeliest class of each case
    probabilities: Array  # (cases, classes), in the order of `model.preparation.labels`


def prediction(probabilities: Array, classes: Labels) -> Prediction:
    check_finite(probabilities)
    return Prediction([classes[index] for index in probabilities.argmax(axis=1)], probabilities)


def prediction_columns(found: Prediction, names: Sequence[str] | None) -> NamedColumns:
    cases = ("case", names or range(1, len(found.labels) + 1))
    if not found.probabilities.size:
        return [cases, ("value", found.labels)]
    chances = found.probabilities.max(axis=1).astype(float).round(6).tolist()
    return [cases, ("label", found.labels), ("probability", chances)]


def check_finite(outputs: Array) -> None:
    if (broken := np.flatnonzero(~np.isfinite(outputs).all(axis=1))).size:
        raise InputError(
            f"the model's output for case {broken[0] + 1} is not finite; "
            "its values may be far outside the training data's"
        )


def classes_of(train: Series | Images, earlier: Labels) -> Labels:
    """Those of a run to start from are kept, unless there are others."""
    if set(map(str, train.required_labels())) <= set(map(str, earlier)):
        return earlier
    classes: Labels = sorted(set(train.required_labels()))  # type: ignore[assignment, type-var]
    if len(classes) < 2:
        raise InputError(f"{train.name} has one class, {classes[0]!r}; a classifier needs two")
    spellings: dict[str, object] = {}
    for label in classes:
        if (other := spellings.setdefault(str(label).casefold().rstrip("."), label)) != label:
            warnings.warn(f"{train.name}: {other!r} and {label!r} are two classes", stacklevel=2)
            break
    return classes


def class_indices(data: Series | Images, classes: Labels) -> Array:
    # By their text, so that an archive's 3 is a .ts file's "3".
    index = {str(label): number for number, label in enumerate(classes)}
    labels = [str(label) for label in data.required_labels()]
    if unseen := sorted(set(labels) - set(index)):
        raise InputError(f"{data.name} has labels that training never saw: {unseen[:10]}")
    return np.array([index[label] for label in labels], np.int64)


def sample(count: int, limit: int) -> Array:
    """The same random cases for every model; all of them when `limit` is 0."""
    return np.sort(np.random.default_rng(0).permutation(count)[: limit or count])


def accuracies(scores: Array, truth: Array) -> Metrics:
    correct = hits(scores, truth)
    recalls = [correct[truth == label].mean() for label in np.unique(truth)]
    return {
        "test_accuracy": float(correct.mean()),
        "test_balanced_accuracy": float(np.mean(recalls)),
        "scored_cases": len(truth),
    }


def hits(scores: Array, truth: Array) -> Array:
    """1 or 0 for each case, and NaN where the scores are not finite."""
    return np.where(np.isfinite(scores).all(axis=1), scores.argmax(axis=1) == truth, np.nan)
