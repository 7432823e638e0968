"""The recurrent engine's kernels that know no rule: what each takes, and its source text."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from arrayattn_backends.gpu.declarations import enum, members

SOURCES = Path(__file__).parent / "src"
THREADS, ROWS, STRIP = 128, 32, 16  # of a block, of a chunk, and the state's columns in a scan
_SQUARE = ROWS * (ROWS + 4)
_SIZES = "int heads, tokens, chunks, span, width, value_width"
OF_STATES = "int initial_step, last_step; bool wants_last"


class Stage(NamedTuple):
    """One kernel, whose code defines `run(call)`. A dialect makes the struct `Call` of the rest."""

    name: str
    dtype: str  # of `Data`
    code: str
    numbers: str  # with a `<name>_layout` for each strided input
    inputs: str
    outputs: str
    shared: int  # floats
    resident: int  # the blocks that a processor's registers should hold at once


@cache
def text_of(files: str) -> str:
    return "\n".join((SOURCES / f"{name}.h").read_text(encoding="ascii") for name in files.split())


def stage(
    name: str,
    code: str,
    numbers: str,
    inputs: str,
    outputs: str,
    *,
    dtype: str = "float32",
    shared: int = 0,
    resident: int = 2,
) -> Stage:
    layouts = [f"long {x.name}_layout[5]" for x in members(inputs) if x.strided]
    numbers = "; ".join([_SIZES, numbers, *layouts])
    return Stage(name, dtype, code, numbers, inputs, outputs, shared, resident)


class Steps(NamedTuple):
    prepare: Stage
    scan: Stage
    scan_back: Stage
    join: Stage
    pull: Stage
    carry: Stage


@cache
def steps(width: int, value_width: int, exact: bool) -> Steps:
    """For padded widths. Unless `exact`, a product with the state may round its factors to TF32."""

    def code(files: str, **constants: int) -> str:
        return enum(kWidth=width, kValueWidth=value_width, **constants) + text_of(f"chunks {files}")

    def scan(name: str, backward: bool) -> Stage:
        return stage(
            name,
            code("products scan", kExact=exact, kBackward=backward),
            f"{OF_STATES}, summarises, keeps, wants_reads; int runs, run_chunks",
            "float faded_keys, faded_readers, solved_feedback?, given, pairs, rates, entering?, "
            "initial?*; int table",
            "float reads, written, states, maps, last",
            shared=10 * ROWS * (STRIP + 4) + _SQUARE,
        )

    prepare = stage(
        "prepare",
        code("products prepare"),
        "int slots; uint starts, before; bool by_feature",
        "float keys, readers, feedback?, values, fades; int firsts?*",
        "float faded_keys, faded_readers, solved_feedback, solved_values, pairs, feeds; int table",
        shared=4 * _SQUARE,
        resident=3,
    )
    join = stage(
        "join",
        code("join"),
        "int initial_step, runs, run_chunks; bool backward",
        "float maps, initial?*; int firsts?*",
        "float entering",
        shared=width * STRIP,
    )
    pull = stage(
        "pull",
        code("products pull", kExact=exact),
        "bool by_feature, wants_decay",
        "float keys, readers, feedback?, fades, feeds?, states, d_states, written, d_written, "
        "d_reads; int table",
        "float d_keys, d_readers, d_feedback, d_values, d_decays",
        shared=3 * _SQUARE,
    )
    carry = stage(
        "carry",
        code("carry"),
        "bool is_peak, backward",
        "float summaries, initial?*",
        "float entering",
    )
    return Steps(prepare, scan("scan", False), scan("scan_back", True), join, pull, carry)
