"""What tracing by JAX could break: linear memory, and a decoding state that changes in place."""

import pytest

import arrayattn as aa

jax = pytest.importorskip("jax")


def test_xla_does_not_keep_every_tile():
    def scratch_bytes(length):
        gradient = jax.jit(jax.grad(lambda x: aa.softmax_attention(x, x, x).sum()))
        x = jax.ShapeDtypeStruct((1, length, 2), "float32")
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(1536) <= 1.5 * scratch_bytes(1024)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_decoding_refuses_to_be_traced(transform):
    state = aa.DecodeState()
    step = transform(lambda x: aa.decode(aa.softmax_attention, state, x, x, x))
    with pytest.raises(RuntimeError, match=r"jax\.jit"):
        step(jax.numpy.ones((2, 1, 4)))
    assert state.length == 0
