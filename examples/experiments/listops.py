"""ListOps (Nangia and Bowman 2018) from its grammar, as train.tsv and test.tsv.

An expression such as `[MAX 2 [SM 7 8 ] 4 ]` has one digit for its value, here 5.
"""

import argparse
import random
import statistics
from collections import Counter
from pathlib import Path

OPERATORS = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}
MAX_DEPTH, MAX_ARGUMENTS, NESTING = 10, 10, 0.25

Example = tuple[str, int]


def expression(rng: random.Random, room: int, depth: int = 1) -> tuple[list[str], int] | None:
    """Tokens and their value, or None as soon as they outgrow `room`."""
    if depth == MAX_DEPTH or (depth > 1 and rng.random() >= NESTING):
        digit = rng.randrange(10)
        return ([str(digit)], digit) if room > 0 else None
    operator = rng.choice(list(OPERATORS))
    tokens, values = [operator], []
    for _ in range(rng.randint(2, MAX_ARGUMENTS)):
        argument = expression(rng, room - len(tokens) - 1, depth + 1)
        if argument is None:
            return None
        tokens += argument[0]
        values.append(argument[1])
    return [*tokens, "]"], OPERATORS[operator](values)


def examples(count: int, shortest: int, longest: int, seed: int = 0) -> list[Example]:
    """Distinct expressions, so that no split shares one with another."""
    if not 16 <= shortest <= longest <= 10_000:  # others are too few, or too rarely drawn
        raise ValueError(f"need 16 <= shortest <= longest <= 10,000, got {shortest}, {longest}")
    rng = random.Random(seed)
    found: dict[str, int] = {}
    while len(found) < count:
        drawn = expression(rng, longest)
        if drawn and len(drawn[0]) >= shortest:
            found[" ".join(drawn[0])] = drawn[1]
    return list(found.items())


def first_token_accuracy(train: list[Example], test: list[Example]) -> float:
    """What a model gets by answering the outermost operator's commonest value."""
    counts = Counter((source.split()[0], value) for source, value in train)
    guess = {name: max(range(10), key=lambda value: counts[name, value]) for name in OPERATORS}
    return statistics.mean(guess[source.split()[0]] == value for source, value in test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--lengths", type=int, nargs=2, default=(16, 64), metavar=("MIN", "MAX"))
    parser.add_argument("--train", type=int, default=32_000, help="training expressions")
    parser.add_argument("--test", type=int, default=4_000, help="test expressions")
    args = parser.parse_args()
    everything = examples(args.train + args.test, *args.lengths)
    splits = {"train": everything[: args.train], "test": everything[args.train :]}
    args.out.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        lines = "".join(f"{source}\t{value}\n" for source, value in rows)
        (args.out / f"{split}.tsv").write_text(f"Source\tTarget\n{lines}")
    print(f"test accuracy from the first token alone: {first_token_accuracy(**splits):.3f}")
