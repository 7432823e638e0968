"""Give damaged input to each of training's parsers, and train a step on whatever gets through.

    python -m tests.stress.fuzz_training [TARGET ...] [--seconds S] [--seed N] [--case K]

A result, an InputError or a TrainingError passes. Any other exception, a warning from NumPy, a
slow case, or one that needs much memory is a fault. `--case` repeats one, with its traceback.
"""

import io
import random
import resource
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from arrayattn.layers._choices import option_types
from arrayattn.layers.torch import LAYERS
from arrayattn.training import InputError, TrainingError, load
from arrayattn.training._attention import recipe_types
from tests.stress import fuzz_inputs as damage
from tests.stress.fuzzing import parser_for, run_cases
from tests.training.samples import (
    SAMPLES,
    TEXT,
    byte_level_tokenizer,
    interrupted,
    ramps,
    train,
    without_plots,
)

CASE_SECONDS = 5  # of processor time
MEMORY = 3 * 2**30

TINY = {"width": 4, "heads": 1, "layers": 1, "batch": 2, "steps": 1, "attention": "linear"}
TINY_TEXT = {"length": 4, "eval_lengths": [4], "eval_limit": 16}

ROWS = range(12)
TS = [
    "@problemName é\n@univariate false\n@dimensions 2\n@classLabel true a b\n@data\n"
    + "".join(f"1,?,{n}:4.5,5,6:{'ab'[n % 2]}\n" for n in ROWS),
    "@timeStamps true\n@classLabel true\n@data\n"
    + "".join(f"(0,1),({n + 1},2):(1,5):{n % 2}\n" for n in ROWS),
    "@timeStamps true\n@classLabel true\n@data\n"
    + "".join(f"(2024-01-01 00:00,1),(2024-01-02 {n:02}:00,2):{n % 2}\n" for n in ROWS),
]
SEQUENCES = [
    "text,label\n" + "".join(f'"the café, {n}",{"ab"[n % 2]}\n' for n in ROWS),
    "Source\tTarget\n" + "".join(f"( ( [MAX {n} ) ] )\t{n % 2}.0\n" for n in ROWS),
    "Title\n\nid;text;class\n" + "".join(f'{n};"a\nb ""c""";{n % 2}\n' for n in ROWS),
]
CASES = [
    "id,time,x,z,label\n" + "".join(f"{n // 2},{n % 2},{n}.5,1,{n // 2 % 2}\n" for n in range(24)),
    "label,t0,t1,t2\n" + "".join(f"{'ab'[n % 2]},{n}.5,-1,\n" for n in ROWS),
    "".join(f"{n % 2}\t{n}.5\t2e-1\tNaN\n" for n in ROWS),
    "sequence,label\n" + "".join(f'"[0.5, {n}, nan]",{n % 2}\n' for n in ROWS),
    "".join(f"{n % 2}.0\tP{n}\t7\ta b {n}\tc d\n" for n in ROWS),
]
MANY = [
    "unique_id,ds,y,z\n" + "".join(f"{'aé'[n % 2]},{n // 2},{n % 5},{n}\n" for n in range(25)),
    "unique_id,ds,y\n" + "".join(f"{n // 13},{2000 + n % 13}-01-31,{n}\n" for n in range(26)),
]
OBSERVATIONS = [
    "t,x,é\n" + "".join(f"{n}.5,{n % 3},-{n}e-1\n" for n in ROWS),
    "sep=;\nSite;Oslo\n;time;x\n" + "".join(f"{n};{n};1.23{n % 10},5\n" for n in ROWS),
    "".join(f"{n}\t{n % 5}\tNA\t1\n" if n == 3 else f"{n}\t{n}\t2\t1\n" for n in ROWS),
]
DATES = ["2024-03-{}T10:00+01:00,1", "{}/03/2024 10:00,1", "3/{}/24 1:00 PM,1", "{} Mar 2024,1"]
DATES = ["date,x\n" + "".join(f"{row.format(n + 10)}{n}\n" for n in ROWS) for row in DATES]
DATES += ["q,x\n" + "".join(f"{2000 + n // 4} Q{n % 4 + 1},{n}\n" for n in ROWS)]
DATES += ["month,year,x\n" + "".join(f"May,{1990 + n},{n}\n" for n in ROWS)]
DATES += ["m,x\n" + "".join(f"{['Jan', 'Jul'][n % 2]}-{90 + n // 2},{n}\n" for n in ROWS)]
DATES += ["Date;Time;x\n" + "".join(f"13/03/2024;{n + 9}.00.00;{n},5\n" for n in ROWS)]
DATES += ["d,x,y\n" + "".join(f"{2000 + n}-W{n + 10},{'.' if n == 3 else n},1\n" for n in ROWS)]
DATES += ["d,x\n" + "".join(f"2024-03-{n + 20} 00:00+0{1 + n // 11}:00,{n}\n" for n in ROWS)]
HEADINGS = [[f"V{n + 2}" for n in ROWS], [f"{2000 + n}" for n in ROWS]]
HEADINGS += [[f"2024-{n + 1:02}-28" for n in ROWS]]
A_ROW = [
    f"name,{','.join(names)}\na,{','.join(map(str, ROWS))}\nb,1,.,3.5,4,5,6,7\n"
    for names in HEADINGS
]
TSF = [
    f"@attribute series_name string\n@attribute start_timestamp date\n@frequency {frequency}\n@data"
    + "".join(f"\nT{n}:2024-01-3{n} 00-00-00:1,?,{','.join(map(str, ROWS))}" for n in (0, 1))
    for frequency in ("monthly", "daily", "10_minutes")
]
FREQUENCIES = "D B 2h bh 15min W-MON MS ME QE YS SME C 0D -1D 1ns 99999999999D 9999YS x"
SPEC_VALUES = "0 -1 2 0.5 1e-320 1e308 nan true none x () (1,2) (-1,-1) (none,0) [0] {[]} 1e30"


def fit(task, data, **options):
    sizes = {"text": TINY_TEXT, "forecast": {"length": 2, "validation": 0}}.get(task, {})
    model = train(task, data, **(TINY | sizes | options))
    if task not in ("text", "recall"):
        model.predict(data)
    if task == "forecast":
        model.predict(data, horizon=3)
    return model


def text_file(task, name, samples, folder, rng, **options):
    (folder / name).write_bytes(damage.text(rng.choice(samples), rng))
    fit(task, folder / name, **options)


def parquet(folder, rng):
    task, samples = rng.choice([("series", CASES[:2]), ("forecast", MANY)])
    frame = pd.read_csv(io.StringIO(rng.choice(samples)))
    name = rng.choice(list(frame))
    kinds = ["category", "Float32", "string", "bool", "M8[s]", "m8[s]", "M8[ns, UTC]", "period[M]"]
    with suppress(TypeError, ValueError):
        frame[name] = frame[name].astype(rng.choice(kinds))
    frame[name] = frame[name].mask(frame.index == rng.randrange(60))
    content = rng.choice([frame, frame.set_index(name)]).to_parquet()
    (folder / "a.parquet").write_bytes(
        damage.mutated(content, rng) if rng.random() < 0.3 else content
    )
    fit(task, folder / "a.parquet")


def frequency(folder, rng):
    (folder / "a.csv").write_text(rng.choice(DATES))
    name = rng.choice(FREQUENCIES.split())
    if rng.random() < 0.4:
        name = damage.mutated(name.encode(), rng).decode(errors="surrogateescape")
    fit("forecast", folder / "a.csv").predict(folder / "a.csv", horizon=3, frequency=name)


def recall(folder, rng):
    """It reads no file, so its options are what can be wrong."""
    numbers = [-1, 0, 1, 2, 3, 4, 5, 8, 33, 10**6]
    options = {"pairs": rng.sample(numbers, rng.choice([0, 1, 1, 2])), "shift": rng.random() < 0.5}
    options |= {"vocabulary": rng.choice([*numbers, 16, 67]), "validation": rng.choice([0, 0.2])}
    fit("recall", None, **options).evaluate(pairs=[rng.choice(numbers)])


def archive(folder, rng):
    task, labels = rng.choice(["series", "images"]), np.arange(12) % 2
    arrays = {"x": np.arange(12 * 9).reshape(12, 3, 3) / 200, "y": labels}
    if task == "series":
        arrays |= rng.choice([{}, {"times": np.arange(3)}, {"lengths": labels + 2}])
    if rng.random() < 0.3:
        arrays = {f"{name}_{end}": x for name, x in arrays.items() for end in ("train", "test")}
    with warnings.catch_warnings(action="ignore"):
        (folder / "a.npz").write_bytes(damage.archive(arrays, rng))
    fit(task, folder / "a.npz")


def pictures(folder, rng):
    damage.picture_folder(folder, rng)
    fit("images", folder, image_size=rng.choice([None, 4]))


def tokenizer(folder, rng):
    (folder / "a.json").write_bytes(damage.json_text(good_tokenizer(), rng))
    fit("text", TEXT, tokens=str(folder / "a.json")).generate("the", count=2)


@cache
def good_tokenizer():
    return byte_level_tokenizer(TEXT.decode()).to_str().encode()


def run_folder(folder, rng):
    task, name = rng.choice(list(SAMPLES)), rng.choice(["run.json", "checkpoint", "metrics.json"])
    options = TINY | {"steps": 3, "validation": 0.2, "checkpoint_every": 1}
    good = folder.parent / f"{task}-{name}"
    if not good.exists():
        with interrupted(None if name == "metrics.json" else 2), suppress(KeyboardInterrupt):
            train(task, out=good, **options)
    shutil.copytree(good, folder, dirs_exist_ok=True)
    if name == "checkpoint":
        path = folder / "checkpoint.safetensors"
        path.write_bytes(damage.checkpoint(path, rng))
    else:
        (folder / name).write_bytes(damage.json_text((folder / name).read_bytes(), rng))
    if rng.random() < 0.5:
        load(folder, device="cpu").evaluate(SAMPLES[task][0])
    else:
        train(task, out=folder, resume=True, **options)


def attention(folder, rng):
    name = rng.choice(list(LAYERS))
    keys = rng.sample(list(option_types(LAYERS[name], recipe_types)), rng.choice([1, 1, 2]))
    spec = f"{name}:" + ",".join(f"{key}={rng.choice(SPEC_VALUES.split())}" for key in keys)
    if rng.random() < 0.4:
        spec = damage.mutated(spec.encode(), rng).decode(errors="surrogateescape")
    if rng.random() < 0.5:
        fit("series", ramps(8), attention=spec)
    else:
        fit("text", TEXT, attention=spec).generate(count=2)


TARGETS = {
    "text": partial(text_file, "text", "a.txt", ["Café au lait,\r\n12 €. " * 6]),
    "ts": partial(text_file, "series", "a.ts", TS),
    "sequences": partial(text_file, "series", "a.csv", SEQUENCES),
    "cases": partial(text_file, "series", "a.tsv", CASES),
    "regression": partial(text_file, "series", "a.csv", CASES[::2], regression=True),
    "many": partial(text_file, "forecast", "a.csv", MANY, horizon=2, targets="y"),
    "parquet": parquet,
    "observations": partial(text_file, "forecast", "a.csv", OBSERVATIONS),
    "dates": partial(text_file, "forecast", "a.csv", DATES),
    "rows": partial(text_file, "forecast", "a.csv", A_ROW),
    "tsf": partial(text_file, "forecast", "a.tsf", TSF),
    "frequency": frequency,
    "recall": recall,
    "npz": archive,
    "pictures": pictures,
    "tokenizer": tokenizer,
    "run": run_folder,
    "attention": attention,
}


def attempt(target, seed, case, scratch):
    """Whether the input was accepted. A fault is raised."""
    folder = Path(scratch, "case")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with (
        warnings.catch_warnings(action="ignore"),
        without_plots(),
    ):
        warnings.simplefilter("error", RuntimeWarning)
        try:
            TARGETS[target](folder, random.Random(f"{target} {seed} {case}"))
        except (InputError, TrainingError):
            return False
    return True


def fuzz(target, options, scratch):
    """The number of faults."""
    one = partial(attempt, scratch=scratch)
    outcomes, faults = run_cases(one, target, options, CASE_SECONDS, shown=1)
    summary = f"{outcomes[True]} accepted, {outcomes[False]} refused, {faults} faults"
    print(f"{target}: {summary}", flush=True)
    return faults


def main():
    options = parser_for(__doc__, TARGETS, seconds=15).parse_args()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    fit("series", ramps(8))  # imports what the first case would otherwise be charged for
    with tempfile.TemporaryDirectory() as scratch:
        targets = options.targets or TARGETS
        if options.case is None:
            return sum(fuzz(name, options, scratch) for name in targets) > 0
        for name in targets:
            print("accepted" if attempt(name, options.seed, options.case, scratch) else "refused")
    return False


if __name__ == "__main__":
    sys.exit(main())
