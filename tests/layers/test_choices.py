"""The attention string, and the plugin files that add names to it."""

import pickle

import pytest

from arrayattn.layers import read_plugins
from arrayattn.layers._choices import parse_attention, with_own
from arrayattn.layers.torch import LAYERS, SoftmaxAttention

PLUGIN = """\
from arrayattn.layers.torch import SoftmaxAttention

class _Base(SoftmaxAttention): ...

class Near_By(_Base):  # über
    def __init__(self, width, heads, *, reach: int = 1, **options):
        super().__init__(width, heads, window=(reach, 0), **options)
"""


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (" agf : order = 3, basis=(1.5,-1.5)", {"order": 3, "basis": (1.5, -1.5)}),
        ("agf:basis=chebyshev,learn-theta0=yes", {"basis": "chebyshev", "learn_theta0": True}),
        ("rpc:iterations=08,lam=1", {"iterations": 8, "lam": 1.0}),
        ("sc-rfa:window=none,decay=False", {"window": None, "decay": False}),
    ],
)
def test_options_are_read_as_the_layer_annotates_them(text, options):
    (choice,) = parse_attention(text, 1, LAYERS)
    assert repr(choice.options) == repr(options)


def test_the_last_entry_repeats_and_a_callers_options_are_kept_apart():
    choices = parse_attention("rpc/agf:penalty=2", 3, LAYERS, extras=lambda _: {"penalty": float})
    found = [(x.name, x.options, x.extras) for x in choices]
    assert found == [("rpc", {}, {})] + [("agf", {}, {"penalty": 2.0})] * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no attention ''"),
        ("keep", "no attention 'keep'"),
        ("rpc:iterations", "OPTION=VALUE"),
        ("rpc:lam=1,lam=2", "once"),
        ("rpc:device=meta", "cannot take"),
        ("rpc:iterations=1.5", "rpc:iterations: .* integer"),
        ("rpc:lam=nan", "finite"),
        ("rfa:window=(1,2,3)", r"\(integer, integer\) or none"),
        ("rfa:decay=perhaps", "boolean"),
        ("rpc:lam=" + "(" * 5000, "finite"),
        ("rpc/" * 5000, "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_string_is_refused_with_its_cause(text, words):
    with pytest.raises(ValueError, match=words):
        parse_attention(text, 2, LAYERS)


@pytest.mark.parametrize("name", ["rope", "keep", "a/b"])
def test_a_users_layer_cannot_take_a_name_that_means_something_else(name):
    with pytest.raises(ValueError, match="name"):
        with_own(LAYERS, {name: SoftmaxAttention})


def test_a_users_layer_may_keep_a_name_that_a_recurrence_has_since_got():
    assert with_own(LAYERS, {"gla": SoftmaxAttention})["gla"] is SoftmaxAttention


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_plugins_layers_are_named_take_their_options_and_pickle(tmp_path, encoding, newline):
    path = tmp_path / "torch.py"  # which must not hide the package
    path.write_text(PLUGIN, encoding, newline=newline)
    own = read_plugins([path, str(path)])
    assert list(own) == ["near-by"]
    assert read_plugins(path) == own
    (choice,) = parse_attention("near-by:reach=3,symmetric=on", 1, with_own(LAYERS, own))
    layer = pickle.loads(pickle.dumps(choice.build(8, 2)))
    assert (type(layer), layer.window, layer.symmetric) == (own["near-by"], (3, 0), True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot read the plugin .*mine.py"),
        (b"x = 1\n", "mine.py defines no layer"),
        (b"x = 1\ny = x / 0\n", "mine.py, line 2: ZeroDivisionError"),
        (b"x = 1\ndef\n", "SyntaxError.* line 2"),
        (b"raise SystemExit(0)\n", "line 1: SystemExit"),
        (PLUGIN.encode("utf-16"), "mine.py is UTF-16"),
        (PLUGIN.encode() + b"class NEAR_BY(_Base): ...\n", "second layer 'near-by'"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_wrong_plugin_is_refused_with_its_cause(tmp_path, source, words):
    if source is not None:
        (tmp_path / "mine.py").write_bytes(source)
    with pytest.raises(ValueError, match=words):
        read_plugins([tmp_path / "mine.py"])
