"""State rules through the public calls, against the float64 token loop.

Each rule, dtype and padded width is compiled apart, so most cases share two rules at one size.
"""

import numpy as np
import pytest

import arrayattn as aa
from tests.compare import assert_close
from tests.states import test_known_faults as faults
from tests.states.cases import NAMES, busy_case, case
from tests.states.random_rules import random_call
from tests.states.state_calls import StateCall

exhaustive = pytest.mark.exhaustive

ONE_OF_EACH = {
    faults.test_a_decay_of_a_trillionth_on_some_features: ("kda",),
    faults.test_a_steep_gate_before_mild_ones: ("kda", -np.inf),
    faults.test_the_gates_gradient_under_strong_decay: ("gated_deltanet",),
    faults.test_zeros: ("beta",),
    faults.test_lengths_around_a_chunk: ("kda", 1),
    faults.test_a_loss_on_one_result_alone: ("gated_deltanet", "state", "autodiff"),
    faults.test_nan_stays_in_its_document: ("kda",),
    faults.test_padding_leaves_the_state_undecayed_whatever_it_holds: ("gated_deltanet",),
    faults.test_one_call_is_several: ("kda", (60, 63, 64, 68)),
}


@pytest.mark.parametrize("fault", ONE_OF_EACH, ids=lambda x: x.__name__.removeprefix("test_"))
def test_known_fault(backend, fault):
    fault(backend, *ONE_OF_EACH[fault])


def test_one_key_is_reflected_again_and_again(backend):
    call, ones = case("gated_deltanet", 200, 16, 3, 1, 1), np.ones((1, 1, 200))
    call.but(k=np.full((1, 1, 200, 16), 0.25), g=0 * ones, beta=2 * ones).check(backend)


def test_nan_in_a_later_token_moves_no_earlier_output(backend):
    call = case("gated_deltanet", 45, 16, 3, 1, 1)
    late = {name: x.copy() for name, x in call.args.items()}
    for x in late.values():
        x[:, :, 41] = np.nan
    before, after = call.run(backend), call.but(**late).run(backend)
    for name in ("out", "grad_q"):
        np.testing.assert_array_equal(after[name][:, :, :41], before[name][:, :, :41])
    assert np.isnan(after["out"][:, :, 41:]).all()


def test_runs_side_by_side_with_every_option_and_shared_heads(backend):
    call = busy_case("gated_deltanet", 4)
    shared = {name: x[:, :1] for name, x in call.args.items() if name != "q"}
    call.but(**shared, initial_state=call.options["initial_state"][:, :1]).check(backend)


def test_a_long_memory_across_runs(emulator):
    call = case("gated_deltanet", 140, 4, 3, 1, 1).with_initial_state()
    call.but(g=call.args["g"] / 16, beta=call.args["beta"] / 16).check(emulator.backend)
    assert emulator.has_launched("join")


def test_decoding_takes_one_launch_a_token(emulator):
    call, state, outs = case("kda", 12), aa.DecodeState(), []
    for part in (np.s_[:10], np.s_[10:11], np.s_[11:]):
        args, _ = call.tokens(part).arrays(emulator.backend.library, "float32")
        emulator.launches.clear()
        outs.append(aa.decode(call.rule, state, *args.values(), impl="fused").numpy())
    assert len(emulator.launches) == 1
    assert_close(np.concatenate(outs, axis=2), call.expected["out"], 2e-5)


@exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_the_gallery(backend, name):
    busy_case(name).check(backend)
    case(name, 1).with_initial_state().check(backend, via=None)


@exhaustive
@pytest.mark.parametrize("seed", range(8))
def test_random_rules(backend, seed):
    call = random_call(seed)
    call.check(backend)
    call.tokens(np.s_[:1]).but(
        key_mask=np.ones((2, 1), bool), segments=np.zeros((2, 1), int)
    ).check(backend, via=None)


@exhaustive
@pytest.mark.parametrize(
    ("name", "dtype", "width", "value_width"),
    [
        ("gated_deltanet", "bfloat16", 128, 128),
        ("kda", "float16", 70, 40),
        ("gla", "float32", 128, 256),
        ("kda", "bfloat16", 128, 256),
    ],
)
def test_dtypes_and_large_states(backend, name, dtype, width, value_width):
    for length in (70, 1):
        call = case(name, length, width, value_width, 1, 1).with_initial_state()
        call.rounded(dtype).check(backend, dtype)


def widest_call():
    """Sixteen vectors: as many writes, every other one with feedback, and reads between them."""
    names = [f"x{n}" for n in range(16)]
    lines = [f"def rule(xp, state, q, k, v, {', '.join(names)}):", "out, old = k @ state, state"]
    for n, name in enumerate(names):
        lines.append(
            f"state = state + xp.outer({name}, {'v - k @ old' if n % 2 else f'{n} * v + 1'})"
        )
    namespace = {}
    exec("\n    ".join([*lines, "return state, out + q @ state"]), namespace)
    rule = aa.state_rule(**dict.fromkeys(names, "like_k"))(namespace["rule"])
    return StateCall.of(rule, np.random.default_rng(0).standard_normal((19, 1, 1, 5, 6)) / 8)


@exhaustive
def test_the_most_operands_fit_metals_buffers(backend):
    widest_call().check(backend)


@pytest.mark.parametrize(
    ("width", "value_width", "dtype", "reason"),
    [
        (129, 8, "float32", "states up to 128 × 256, not 129 × 8"),
        (8, 257, "float32", "states up to 128 × 256, not 8 × 257"),
        (8, 8, "float64", "not float64"),
    ],
)
def test_refusals_say_why(emulator, width, value_width, dtype, reason):
    q, v = (emulator.backend.library.array(np.ones((1, 2, x)), dtype) for x in (width, value_width))
    route = aa.explain(aa.recurrent_attention, q, q, v)
    assert route.path == "portable"
    assert reason in route.reason
