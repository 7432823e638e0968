"""Small data with a known answer, and settings for models that train in a moment."""

import csv
import io
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from arrayattn import training
from arrayattn.training._loop import Trainer
from arrayattn.training._tasks import TASKS as MODELS

SMALL = {"width": 16, "heads": 2, "steps": 6, "batch": 6, "device": "cpu"}
SMALL_FLAGS = " ".join(f"--{name} {value}" for name, value in SMALL.items()) + " --quiet"
TEXT = b"the quick brown fox jumps over the lazy dog. " * 60
PLUGIN = """
from pathlib import Path

from arrayattn.layers.torch import RoPEAttention

Path("ran").touch()

class Mine(RoPEAttention):
    pass
"""


def ramps(count=24):
    """Rising and falling series of unequal lengths at irregular times, with a missing value.

    Made from whole numbers, so that it has the same bits everywhere.
    """
    cases, labels, times = [], [], []
    for index in range(count):
        steps = np.arange(4 + index % 5)
        slope = 1 if index % 2 else -1
        cases.append(np.stack([slope * steps + index % 3, steps * index % 4], axis=1) / 4)
        labels.append("up" if slope > 0 else "down")
        times.append(1_700_000_000 + 60 * np.cumsum(1 + (steps + index) % 3))
    cases[0][1, 1] = np.nan
    return cases, labels, times


def bars(count=60):
    """Noisy 6 × 6 images of a horizontal or a vertical bar."""
    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(0, 60, (count, 6, 6), np.uint8), np.arange(count) % 2
    for image, label in zip(pixels, labels, strict=True):
        (image.T if label else image)[rng.integers(6)] = 220
    return pixels, labels


def waves(rows=400):
    """A sine and a cosine at irregular times, with gaps."""
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.2, 1.0, rows))
    values = np.stack([np.sin(times), 50 + 10 * np.cos(times)], axis=1)
    values[rng.random(values.shape) < 0.03] = np.nan
    return times, values


def byte_level_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


TASKS = {
    "text": (TEXT, {"length": 8, "eval_limit": 128}),
    "series": (ramps(), {}),
    "forecast": (waves(), {"length": 8}),
    "images": (bars(), {"patch": 3, "pgd_steps": 2}),
}
SAMPLES = TASKS | {"recall": (None, {"pairs": [2]})}  # with the task that takes no data


def write_text(folder):
    (folder / "a.txt").write_bytes(TEXT)
    return folder / "a.txt"


def write_ts(folder, labels=("a", "b"), name="a.ts"):
    rows = [f"{n % 3},?,{n % 2}{',1' * (n % 4)}:{labels[n % 2]}" for n in range(20)]
    (folder / name).write_text("\n".join([f"@classLabel true {' '.join(labels)}", "@data", *rows]))
    return folder / name


def write_csv(folder):
    np.savetxt(folder / "a.csv", np.column_stack(waves()), delimiter=",")
    return folder / "a.csv"


def write_npz(folder):
    pixels, labels = bars()
    np.savez(folder / "a.npz", x=pixels, y=labels)
    return folder / "a.npz"


FILES = {"text": write_text, "series": write_ts, "forecast": write_csv, "images": write_npz}


def train(task, data=None, test=None, **options):
    default_data, sizes = SAMPLES[task]
    call = getattr(training, f"train_{task}")
    given = [] if task == "recall" else [default_data if data is None else data, test]
    return call(*given, **(SMALL | sizes | options))


def read(task, source, **options):
    """The sets of data that training would get."""
    return MODELS[task]._read(source, MODELS[task]._settings_type.build(**options))


def read_series(source, **options):
    return read("series", source, **options)


def read_observations(source, **options):
    return read("forecast", source, **options)[0]


@contextmanager
def without_plots():
    """Drawing takes longer than these small runs do."""
    with (
        mock.patch("arrayattn.training._runs.loss_plot", return_value=b""),
        mock.patch("arrayattn.training._tasks.forecast.model.forecast_plot", return_value=b""),
    ):
        yield


def same_weights(one, other):
    first, second = one.network.state_dict(), other.network.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def timeless(metrics):
    timed = ("train_seconds", "tokens_per_second")
    return {name: value for name, value in metrics.items() if name not in timed}


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def contents(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if path.is_file() and path.name != ".lock"
    }


@contextmanager
def interrupted(at_step):
    """Ctrl-C during that step, counted from zero."""
    real = Trainer.step

    def step(self, number):
        loss = real(self, number)
        if number == at_step:
            raise KeyboardInterrupt
        return loss

    with mock.patch.object(Trainer, "step", step):
        yield


def public_data(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside the checkout")
    return path
