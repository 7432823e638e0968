"""The shapes that a state rule's arrays may have, and the errors for those that they may not."""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn import analysis
from examples.state_gallery import gated_deltanet, kda, retnet
from tests.compare import assert_close
from tests.states.cases import case


@pytest.mark.parametrize("shared", ["k v g beta", "q k", "v beta", "q"])
def test_arrays_with_fewer_heads(backend, shared):
    call = case("kda", 50, heads=4)
    call = call.but(**{name: call.args[name][:, :2] for name in shared.split()})
    state_heads = 2 if "g" in shared else 4
    state = np.random.default_rng(0).standard_normal((2, state_heads, 5, 3))
    found = call.but(initial_state=state).rounded("float32").check(backend)
    assert found["state"].shape == state.shape


def test_operands_broadcast(backend):
    call = case("kda", 50)
    call.but(g=call.args["g"][0, :, :1], beta=call.args["beta"][0, 0]).check(backend)
    call = call.but(g=-0.25, beta=0.5, initial_state=np.ones((5, 3)))
    call.check(backend)


def test_any_batch_axes_and_strides():
    q, k, v, g, beta = case("gated_deltanet", batch=6).args.values()
    out, state = gated_deltanet(q, k, v, g, beta, return_state=True)
    split = (x.reshape(2, 3, *x.shape[1:]) for x in (q, k, v, g, beta))
    found = gated_deltanet(*map(np.asfortranarray, split), return_state=True)
    np.testing.assert_array_equal(found[0].reshape(out.shape), out)
    assert found[1].shape == (2, 3, *state.shape[1:])
    alone = gated_deltanet(*(x[0, 0] for x in (q, k, v, g, beta)), return_state=True)
    np.testing.assert_array_equal(alone[0], out[0, 0])
    np.testing.assert_array_equal(alone[1], state[0, 0])
    assert gated_deltanet(*(x[:0] for x in (q, k, v, g, beta))).shape == (0, 2, 70, 3)


X = np.ones((2, 4, 6, 3))
WRONG = [
    ({"k": X[:, :, :5]}, ValueError, "k and q differ in length"),
    ({"k": X[..., :2]}, ValueError, "k and q differ in width"),
    ({"v": X[:, :3]}, ValueError, "v has 3 heads, which must divide the 4"),
    ({"g": X[..., 0]}, ValueError, r"g has shape \(2, 4, 6\), which does not broadcast"),
    ({"g": X[:, :3]}, ValueError, r"g has shape \(2, 3, 6, 3\), which does not broadcast"),
    ({"beta": X}, ValueError, r"beta has shape \(2, 4, 6, 3\), which does not broadcast"),
    ({"beta": np.ones(6, int)}, TypeError, "beta must be a plain real floating point or boolean"),
    ({"beta": [1.0] * 6}, TypeError, "beta is list"),
    (
        {"initial_state": X},
        ValueError,
        r"initial_state has shape .* expected \(\.\.\., heads, 3, 3\)",
    ),
    ({"return_state": 1}, TypeError, "return_state must be True or False"),
    ({"key_mask": np.ones(6)}, TypeError, "key_mask must be a plain boolean"),
    ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
    ({"impl": "fast"}, ValueError, "impl must be one of"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG)
def test_a_wrong_argument(change, error, message):
    with pytest.raises(error, match=message):
        kda(**{"q": X, "k": X, "v": X, "g": -X, "beta": 0.5} | change)


def test_a_wrong_head_operand():
    with pytest.raises(ValueError, match="log_gamma has 3 heads"):
        retnet(X, X, X, np.zeros(3))
    with pytest.raises(TypeError, match="missing its head operand log_gamma"):
        retnet(X, X, X)


@pytest.mark.parametrize("name", ["retnet", "kda", "delta_product"])
def test_decoding(backend, name):
    call, library = case(name).with_initial_state(), backend.library
    state, outs = aa.DecodeState(), []
    for part in (slice(0, 66), slice(66, 67), slice(67, 70)):
        args, options = call.tokens(part).arrays(library, "float32")
        options = options if part.start == 0 else {}
        out, last = aa.decode(call.rule, state, *args.values(), **options, return_state=True)
        outs.append(library.numpy(out))
    assert_close(np.concatenate(outs, axis=2), call.expected["out"], 2e-5)
    assert_close(library.numpy(last), call.expected["state"], 2e-5)
    assert (state.length, state.nbytes) == (70, 4 * call.expected["state"].size)


def test_what_decoding_refuses():
    state = aa.DecodeState()
    aa.decode(retnet, state, X, X, X, -0.5)
    with pytest.raises(ValueError, match="initial_state is for a sequence's first call"):
        aa.decode(retnet, state, X, X, X, -0.5, initial_state=np.ones((3, 3)))
    with pytest.raises(ValueError, match="cannot go back"):
        state.truncate(2)
    with pytest.raises(ValueError, match="the state began with"):
        aa.decode(kda, state, X, X, X, -X, 0.5)
    assert state.length == 6


def test_beams_take_their_states_with_them():
    q, k, v, g, beta = arrays = list(case("kda").args.values())
    state = aa.DecodeState()
    aa.decode(kda, state, *(x[:, :, :69] for x in arrays))
    state.select([1, 1, 0])
    found = aa.decode(kda, state, *(x[[1, 1, 0], :, 69:] for x in arrays))
    assert_close(found, kda(q, k, v, g, beta)[[1, 1, 0], :, 69:], 1e-12)


def test_explain_names_the_path(library):
    args, _ = case("kda").arrays(library, "float32")
    path, reason = aa.explain(kda, *args.values())
    assert path == ("cpu" if library.kernel == "cpu" else "portable")
    if path == "portable":
        assert "no recurrent engine" in reason or "no kernel" in reason
        with pytest.raises(aa.NoKernelError):
            kda(*args.values(), impl="fused")


@pytest.mark.parametrize("name", ["mamba2", "kda", "rwkv7"])
def test_attention_weights_give_the_output(name):
    call = case(name).but(key_mask=np.arange(70) != 9)
    weights = analysis.attention_weights(call.rule, *call.args.values(), **call.options)
    assert_close(weights @ call.args["v"], call.expected["out"], 1e-12)


def test_attention_weights_refuse_what_has_none():
    call = case("delta_product")
    with pytest.raises(ValueError, match="not a weighted sum of v"):
        analysis.attention_weights(call.rule, *call.args.values())
    squashed = aa.state_rule(lambda xp, s, q, k, v: (s + xp.outer(k, v), xp.tanh(q @ s)))
    with pytest.raises(ValueError, match="not a weighted sum of v"):
        analysis.attention_weights(squashed, X, X, X)
    with pytest.raises(ValueError, match="not a weighted sum of v"):
        analysis.attention_weights(retnet, X, X, X, -0.5, initial_state=np.ones((3, 3)))
