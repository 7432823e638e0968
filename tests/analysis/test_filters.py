import numpy as np
import pytest
from scipy.special import eval_jacobi

import arrayattn as aa
from arrayattn import analysis
from tests.compare import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("length", [8, 9])
def test_the_gain_is_what_a_sinusoid_gets(library, rng, length):
    weights = rng.standard_normal((2, 5, length))
    response = analysis.frequency_response(library.array(weights, "float32"))
    frequencies = np.fft.rfftfreq(length)
    outputs = weights @ np.exp(2j * np.pi * np.outer(np.arange(length), frequencies))
    assert_close(library.numpy(response.x), frequencies, 1e-6)
    assert_close(library.numpy(response.y), np.sqrt((np.abs(outputs) ** 2).mean(-2)), 1e-5)


def test_the_high_frequency_share_is_all_but_frequency_zero(library, rng):
    x = rng.standard_normal((2, 6, 3)) + 1
    spectrum = np.fft.fft(x, axis=-2)
    expected = np.linalg.norm(spectrum[:, 1:], axis=(1, 2)) / np.linalg.norm(spectrum, axis=(1, 2))
    padded = library.array(np.concatenate([x * 1e-30, x * np.nan], axis=-2), "float32")
    share = analysis.high_frequency_share(padded, key_mask=library.array(np.arange(12) < 6))
    assert_close(library.numpy(share), expected, 1e-5)


def test_token_similarity_is_the_mean_cosine_of_different_real_tokens(library, rng):
    states = [rng.standard_normal((3, 6, width)) + 0.5 for width in (4, 5)]
    lengths = [6, 4, 1]
    key_mask = np.arange(6) < np.array(lengths)[:, None]
    expected = np.zeros((3, 2))
    for item, depth in np.ndindex(2, 2):
        x = states[depth][item, : lengths[item]]
        x = x / np.linalg.norm(x, axis=-1, keepdims=True)
        expected[item, depth] = (x @ x.T)[np.triu_indices(len(x), 1)].mean()

    arrays = [library.array(np.where(key_mask[..., None], x, np.nan), "float32") for x in states]
    found = analysis.token_similarity(arrays, key_mask=library.array(key_mask))
    assert_close(library.numpy(found), expected, 1e-5)


def test_token_similarity_refuses_a_bare_array():
    with pytest.raises(TypeError, match="list"):
        analysis.token_similarity(np.ones((2, 3, 4)))


@pytest.mark.parametrize("basis", ["monomial", "legendre", (1.0, 0.5)])
def test_the_polynomial_is_scipys(library, rng, basis):
    theta = rng.uniform(-1, 1, (2, 5))
    curve = analysis.agf_polynomial(library.array(theta, "float32"), basis=basis, points=11)
    x, orders = np.linspace(0, 1, 11), np.arange(5)[:, None]
    pair = (0, 0) if basis == "legendre" else basis
    terms = x**orders if basis == "monomial" else eval_jacobi(orders, *pair, x)
    assert_close(library.numpy(curve.x), x, 1e-6)
    assert_close(library.numpy(curve.y), theta @ terms, 1e-5)


def test_repeated_softmax_attention_removes_high_frequencies(library, rng):
    """The first theorem. It holds for any logits, so also when each layer has its own."""
    x = library.array(rng.standard_normal((32, 8)), "float32")
    shares = []
    for _ in range(16):
        shares.append(library.numpy(analysis.high_frequency_share(x)))
        q, k = (library.array(z, "float32") for z in rng.standard_normal((2, 32, 8)))
        x = aa.softmax_attention(q, k, x)
    assert shares[0] > 0.9
    assert shares[-1] < 1e-5


def test_a_graph_filter_is_low_pass_or_high_pass_by_the_signs_of_its_coefficients(rng):
    """The second theorem, for Σ θ_n·Aⁿ with A a softmax attention matrix."""
    k = rng.standard_normal((32, 8))
    a = analysis.attention_weights(aa.softmax_attention, k, k, k)
    powers = np.stack([np.linalg.matrix_power(a, n) for n in range(40)])
    positive, alternating = rng.dirichlet(np.ones(40)), (-0.8) ** np.arange(40)

    def gains(theta):
        return analysis.frequency_response(np.tensordot(theta, powers, 1)).y

    assert gains(positive)[1:].max() < gains(positive)[0] == pytest.approx(1)
    assert gains(alternating)[1:].min() > gains(alternating)[0] == pytest.approx(1 / 1.8, rel=1e-3)


@pytest.mark.parametrize(("theta", "passes"), [((0.5, 0.5), False), ((1.0, -2.0), True)])
def test_agf_lets_high_frequencies_through_with_a_negative_coefficient(library, rng, theta, passes):
    u, s, k, x = (library.array(2 * z, "float32") for z in rng.standard_normal((4, 64, 8)))
    theta = library.array(theta, "float32")
    for _ in range(8):
        x = aa.agf_attention(u, s, k, x, theta, basis="monomial")
    share = library.numpy(analysis.high_frequency_share(x))
    assert share > 0.9 if passes else share < 0.2
