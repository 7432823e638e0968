import sys

import numpy as np
import pytest

import arrayattn as aa
from arrayattn import analysis
from arrayattn.analysis import plots
from tests.compare import assert_close

Figure = pytest.importorskip("matplotlib.figure").Figure
TOKENS = np.random.default_rng(0).standard_normal((4, 6, 8))


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=40).subplots()


def drawn(ax):
    return np.array([line.get_ydata() for line in ax.lines if not line.get_label().startswith("_")])


def test_line_plots_draw_the_numbers_of_any_library(library, ax):
    x = library.array(TOKENS, "float32")
    response = analysis.frequency_response(x)
    curve = analysis.agf_polynomial(x[:, 0, :])
    similarity = analysis.token_similarity([x, x * x])
    profile = analysis.lag_profile(aa.rfa_dynamics(4, 8, like=x), range(5))
    for plot, result, expected in [
        (plots.frequency_response, response, response.y),
        (plots.polynomial, curve, curve.y),
        (plots.token_similarity, similarity, similarity),
        (plots.lag_profile, profile, profile.variance),
    ]:
        ax.clear()
        assert plot(result, ax=ax) is ax
        assert_close(drawn(ax), library.numpy(expected), 0)


def test_the_spectrum_leaves_out_what_rounding_lost(ax):
    shares = drawn(plots.spectrum(analysis.kernel_pca(TOKENS), ax=ax))
    assert np.isnan(shares[:, -1]).all()
    assert_close(shares[:, :-1].sum(-1), np.ones(4), 1e-12)


def test_convergence_draws_both_histories(ax):
    found = analysis.principal_component_pursuit(TOKENS[0], max_iterations=5)
    assert_close(drawn(plots.convergence(found, ax=ax)), [found.residuals, found.changes], 0)


def test_value_similarity_draws_a_point_a_head(ax):
    plots.value_similarity(np.array([0.1, 0.2]), np.array([0.3, 0.4]), ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[0.1, 0.3], [0.2, 0.4]]


def test_weights_are_coloured_around_zero(ax):
    (image,) = plots.weights(TOKENS[0], ax=ax).images
    assert_close(image.get_array(), TOKENS[0], 0)
    assert image.norm(0) == 0.5


def test_tiles_are_drawn_at_their_tokens(ax):
    x = np.ones((2, 128, 4))
    found = analysis.visited_tiles(aa.softmax_attention, x, x, x, causal=True)
    (image,) = plots.tiles(found, ax=ax).images
    assert_close(image.get_array(), np.tri(2), 0)
    assert list(image.get_extent()) == [0, 128, 128, 0]


def test_an_undamped_head_is_marked_infinite(ax):
    summary = analysis.rfa_heads(TOKENS, TOKENS, TOKENS, aa.rfa_dynamics(4, 8))
    plots.heads(summary, "half_life", ax=ax)
    assert [text.get_position()[0] for text in ax.texts if text.get_text() == "∞"] == [0]
    assert_close([bar.get_height() for bar in ax.patches], summary.half_life[1:], 0)


def test_labels_stay_text(ax):
    labels = [r"$\nonsense$", "_first"]
    plots.token_similarity(np.ones((2, 3)), labels=labels, ax=ax).figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels


def test_without_axes_there_is_a_new_figure():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    first, second = (plots.token_similarity(np.ones(3)).figure for _ in range(2))
    assert first is not second
    pyplot.close("all")


def test_what_cannot_be_drawn_is_refused(ax):
    with pytest.raises(ValueError, match="one head"):
        plots.weights(TOKENS, ax=ax)
    with pytest.raises(ValueError, match="lines, points"):
        plots.token_similarity(TOKENS, ax=ax)
    with pytest.raises(ValueError, match="6 labels"):
        plots.token_similarity(TOKENS[0], labels=["one"], ax=ax)
    with pytest.raises(ValueError, match="variance, precision, decay"):
        plots.lag_profile(analysis.lag_profile(aa.rfa_dynamics(4, 8), [1]), "noise", ax=ax)


def test_a_missing_package_names_its_extra(monkeypatch):
    for module in ("matplotlib.pyplot", "scipy.optimize"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="'plot' extra"):
        plots.weights(TOKENS[0])
    with pytest.raises(ImportError, match="'analysis' extra"):
        analysis.matched_cosine(TOKENS, TOKENS)
