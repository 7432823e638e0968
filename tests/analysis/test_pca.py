import itertools
import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import KernelPCA

import arrayattn as aa
from arrayattn import analysis
from tests.compare import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def literal_gram(k):
    kernel = np.exp(k @ k.T / math.sqrt(k.shape[-1]))
    g = kernel.sum(-1)
    return kernel / np.outer(g, g)


def kernel_features(x):
    """The Taylor series of exp(x·y/√2) in two dimensions, as an explicit feature map."""
    x = x / 2**0.25
    terms = [
        x[:, 0] ** a * x[:, 1] ** b / math.sqrt(math.factorial(a) * math.factorial(b))
        for a, b in itertools.product(range(30), repeat=2)
    ]
    return np.stack(terms, axis=-1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_attention_with_the_predicted_values_is_a_projection(library, rng, dtype):
    q, k = rng.standard_normal((2, 12, 2))
    total = kernel_features(k).sum(0)
    q_features, k_features = (f / (f @ total)[:, None] for f in map(kernel_features, (q, k)))
    axes = np.linalg.svd(k_features - k_features.mean(0), full_matrices=False).Vh[:3]
    projection = q_features @ axes.T
    lost = q_features - projection @ axes

    with library.using(dtype):
        q, k = library.array(q, dtype), library.array(k, dtype)
        values = analysis.kernel_pca(k, components=3).values
        out = library.numpy(aa.softmax_attention(q, k, values))
        error = analysis.ProjectionError(
            *map(library.numpy, analysis.projection_error(q, k, values))
        )

    tolerance = 1e-9 if dtype == "float64" else 1e-4
    assert_close(out * np.sign((out * projection).sum(0)), projection, tolerance)
    assert_close(error.feature_norm, (q_features**2).sum(-1).mean(), tolerance)
    assert_close(error.output_norm, (projection**2).sum(-1).mean(), tolerance)
    assert_close(error.error, (lost**2).sum(-1).mean(), tolerance)


def test_the_decomposition_is_scikit_learns(library, rng):
    k = rng.standard_normal((2, 3, 20, 4))
    dtype = library.dtypes[0]
    with library.using(dtype):
        pca = analysis.KernelPCA(*map(library.numpy, analysis.kernel_pca(library.array(k, dtype))))

    tolerance = 1e-9 if dtype == "float64" else 1e-3
    centring = np.eye(20) - 1 / 20
    for head in np.ndindex(2, 3):
        gram, size = literal_gram(k[head]), np.exp(pca.log_scale[head])
        theirs = KernelPCA(4, kernel="precomputed", eigen_solver="dense").fit(gram)
        signs = np.sign((pca.eigenvectors[head] * theirs.eigenvectors_).sum(0))
        assert_close(pca.gram[head] * size, centring @ gram @ centring, tolerance)
        assert_close(pca.eigenvalues[head][:4] * size, theirs.eigenvalues_, tolerance)
        assert_close(pca.eigenvectors[head] * signs, theirs.eigenvectors_, tolerance)


def test_keys_that_overflow_the_kernel_give_finite_results(library, rng):
    k = rng.standard_normal((2, 16, 8))
    k = 25 * k / np.linalg.norm(k, axis=-1, keepdims=True)  # κ(k, k) = exp(221)
    wide = analysis.kernel_pca(k)
    narrow = analysis.kernel_pca(library.array(k, "float32"))
    assert all(np.isfinite(library.numpy(x)).all() for x in narrow)
    assert_close(library.numpy(narrow.log_scale), wide.log_scale, 1e-5)
    assert_close(library.numpy(narrow.eigenvalues), wide.eigenvalues, 1e-3)
    assert not library.numpy(narrow.values).any()
    assert np.abs(library.numpy(narrow.relative_values)).max() > 0.1


def test_a_feature_norm_too_large_for_the_dtype_keeps_its_logarithm():
    q, k = np.full((1, 4), 30.0), np.zeros((3, 4))
    result = analysis.projection_error(q, k, np.ones((3, 2)))
    assert result.feature_norm == np.inf
    assert result.log_feature_norm == pytest.approx(1800 - 2 * math.log(3))
    assert result.output_norm == pytest.approx(2)


def test_identical_keys_have_no_principal_axes(library):
    pca = analysis.kernel_pca(library.array(np.ones((5, 3)), "float32"))
    assert not library.numpy(pca.eigenvalues).any()
    assert not library.numpy(pca.values).any()


def test_padding_changes_nothing(library, rng):
    q, k, v = rng.standard_normal((3, 2, 2, 9, 3))
    key_mask = np.array([[False] * 3 + [True] * 6, [False] * 9])
    short = [x[0, :, 3:].copy() for x in (q, k, v)]
    k[..., :3, :] = v[..., :3, :] = np.nan

    def measure(q, k, v, **mask):
        pca = analysis.kernel_pca(k, **mask)
        return [
            pca.eigenvalues[..., :5],
            analysis.matched_cosine(pca.values, v, **mask),
            analysis.linear_cka(pca.values, v, **mask),
            analysis.projection_error(q, k, v, **mask).feature_norm,
            analysis.projection_error(q, k, v, **mask).output_norm,
        ]

    arrays = [library.array(x, "float32") for x in (q, k, v)]
    padded = measure(*arrays, key_mask=library.array(key_mask))
    for found, expected in zip(map(library.numpy, padded), measure(*short), strict=True):
        assert_close(found[0], expected, 1e-4)
        assert not found[1].any()


def test_projection_error_follows_shared_heads(rng):
    q, (k, v) = rng.standard_normal((4, 5, 3)), rng.standard_normal((2, 2, 7, 3))
    repeated = analysis.projection_error(q, k.repeat(2, axis=0), v.repeat(2, axis=0))
    assert_close(analysis.projection_error(q, k, v), repeated, 1e-12)


def test_matched_cosine_finds_the_best_pairing(library, rng):
    x, y = rng.standard_normal((2, 3, 10, 4))
    units = [a / np.linalg.norm(a, axis=-2, keepdims=True) for a in (x, y)]
    cosines = np.abs(units[0].mT @ units[1])
    pairings = [cosines[:, range(4), order].mean(-1) for order in itertools.permutations(range(4))]
    disguised = x[..., [2, 0, 3, 1]] * [1e-30, -2, 1e25, -1]

    def score(a, b):
        arrays = (library.array(z, "float32") for z in (a, b))
        return library.numpy(analysis.matched_cosine(*arrays))

    assert_close(score(x, y), np.max(pairings, axis=0), 1e-5)
    assert_close(score(x, disguised), np.ones(3), 1e-5)


def test_linear_cka_is_the_alignment_of_centred_gram_matrices(library, rng):
    x, y = rng.standard_normal((10, 4)) + 1, rng.standard_normal((10, 3))
    centring = np.eye(10) - 1 / 10
    a, b = (centring @ z @ z.T @ centring for z in (x, y))
    rotation = np.linalg.qr(rng.standard_normal((4, 4))).Q

    def score(a, b):
        return library.numpy(analysis.linear_cka(*(library.array(z, "float32") for z in (a, b))))

    assert_close(score(x, y), (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b), 1e-5)
    assert_close(score(x, 1e-25 * x @ rotation), 1, 1e-5)


def test_autocast_narrows_nothing(rng):
    k = torch.tensor(rng.standard_normal((9, 4)), dtype=torch.float32)

    def measure():
        values = analysis.kernel_pca(k).values
        error = analysis.projection_error(k, k, values).error
        return torch.stack(
            [error, analysis.matched_cosine(k, values), analysis.linear_cka(k, values)]
        )

    with torch.autocast("cpu", torch.bfloat16):
        inside = measure()
    assert torch.equal(inside, measure())


def test_nan_never_gives_a_plausible_similarity(rng):
    x, y = rng.standard_normal((2, 2, 6, 3))
    x[0, 1, 1] = np.nan
    for similarity in (analysis.matched_cosine, analysis.linear_cka):
        assert np.isnan(similarity(x, y)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("k", "options", "error", "message"),
    [
        (np.ones((4, 2), int), {}, TypeError, "floating"),
        (np.ones(4), {}, ValueError, "two axes"),
        (np.full((4, 2), np.nan), {}, ValueError, "NaN"),
        (np.ones((4, 2)), {"components": 5}, ValueError, "components"),
        (np.ones((4, 2)), {"scale": -1.0}, ValueError, "scale"),
        (np.ones((4, 2)), {"key_mask": np.ones(4)}, TypeError, "boolean"),
        (np.ones((3, 4, 2)), {"key_mask": np.ones((3, 4), bool)}, ValueError, "key_mask"),
    ],
)
def test_bad_arguments_are_named(k, options, error, message):
    with pytest.raises(error, match=message):
        analysis.kernel_pca(k, **options)
