"""Each example runs at a small size, and gives the answer that it is there to show."""

import hashlib
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.compare import assert_close
from tests.processes import START_METHOD, printed_by

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """The `main` of the example that the test is named after, in an empty folder."""
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    script = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
    return lambda **sizes: runpy.run_path(str(script))["main"](**sizes)


def assert_picture_saved():
    (picture,) = Path().glob("*.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_every_example_has_a_test():
    assert all(f"test_{script.stem}" in globals() for script in EXAMPLES.glob("*.py"))


def test_any_backend(run):
    lags = run(length=24)
    assert {"numpy", "torch"} <= lags.keys()
    for found in lags.values():
        assert_close(found, lags["numpy"], 1e-4)


def test_gallery(run, capsys):
    run()
    assert capsys.readouterr().out.count(" on cpu: ") == 11  # tests/rules has their values


def test_state_gallery(run, capsys):
    run()
    assert capsys.readouterr().out.count(" on cpu: ") == 8  # tests/states has their values


def test_split_sequence():
    """The script asserts that both processes match one call."""
    script = f"""if True:
        import runpy, sys, torch.multiprocessing as mp
        mp.spawn = lambda *x, **y: mp.start_processes(*x, **y, start_method={START_METHOD!r})
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    assert printed_by(script, EXAMPLES / "split_sequence.py").count("within") == 4


@pytest.mark.exhaustive
def test_split_sequence_with_spawned_processes():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "split_sequence.py"], timeout=300)
    assert printed.count(b"within") == 4


def test_fit_dynamics(run):
    fitted, errors = run(steps=80, batch=4, length=32)
    assert fitted.omega.item() == pytest.approx(0.8, abs=0.05)
    assert errors["RFA once fitted"] < 0.6 * errors["RFA at the start"]


def test_rpc_corrupted_keys(run):
    changes = run(length=64, width=32, rank=2)
    assert changes["pursuit, then softmax"] < 1e-3
    assert changes["RPC, iterations=1"] < changes["softmax"] < changes["RPC, iterations=6"]


def test_low_pass_against_agf(run):
    softmax, positive, *signed = run(length=48).values()
    assert softmax < 0.01 < positive < 0.3 < 0.9 < min(signed)
    assert_picture_saved()


def test_rfa_irregular_samples(run):
    errors = run(length=120)
    assert errors.pop("RFA with times") < 0.5 * min(errors.values())
    assert_picture_saved()


def test_swap_torch_layer(run):
    assert run(steps=100, length=12) > 0.9
    assert_picture_saved()


@pytest.mark.exhaustive  # on a CPU, MLX takes a minute to compile the step
def test_train_and_decode_mlx(run):
    pytest.importorskip("mlx.core")
    text = b"abcdabefabgh"  # what follows "ab" depends on what came before it
    assert run(text=text, steps=60, width=16) == text


def test_gpt2_kernel_pca(run):
    pytest.importorskip("transformers")
    try:
        scores = run(length=32)
    except OSError as error:
        pytest.skip(f"distilgpt2 is not cached and cannot be downloaded: {error}")
    for table in map(np.asarray, scores.values()):
        assert table.shape == (2, 72)
        assert ((table > 0) & (table < 1)).all()
    assert_picture_saved()


def test_gpt2_with_sc_rfa(run):
    transformers = pytest.importorskip("transformers")
    from tests.ecosystem.tiny_models import tiny

    tiny("llama", vocab_size=384, initializer_range=0.02).save_pretrained("model")
    transformers.ByT5Tokenizer().save_pretrained("model")
    losses = run(name="model", steps=20, length=16, long=32)
    assert len(set(losses.values())) == 3
    assert losses["blend"][0] == pytest.approx(losses["stock"][0], abs=1e-5)
    assert all(after < before - 0.05 for before, after, _ in losses.values())


def test_vit_with_rpc(run):
    pytest.importorskip("sklearn")
    pytest.importorskip("transformers")
    from tests.ecosystem.tiny_models import tiny

    tiny("vit").save_pretrained("model")
    scores = run(name="model", blocks=2, size=8, steps=100, rate=1e-2)
    assert scores["RPC"] != scores["symmetric"] != scores["stock"]
    assert all(score["clean"] > max(0.5, score["Gaussian noise"]) for score in scores.values())


def fine_tuned_digests(folder):
    """Of the weights and logits, on one thread and on two."""
    from arrayattn import huggingface

    example = runpy.run_path(str(EXAMPLES / "vit_with_rpc.py"))
    (images, labels), attention = example["digits"](32), example["ATTENTIONS"]["RPC"]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        model = huggingface.convert(example["pretrained"](folder, 2), attention)
        example["fine_tune"](model, images, labels, steps=3, rate=1e-2)
        with torch.no_grad():
            logits = model.eval()(images[:64], interpolate_pos_encoding=True).logits
        assert logits.isfinite().all()
        numbers = torch.cat([x.detach().flatten() for x in (logits, *model.parameters())])
        yield hashlib.sha256(numbers.numpy()).hexdigest()


def test_fine_tuning_with_rpc_repeats_bit_for_bit(tmp_path, request):
    """In one process and in another. Training magnifies a last bit into points of accuracy."""
    pytest.importorskip("sklearn")
    pytest.importorskip("transformers")
    from tests.ecosystem.tiny_models import tiny

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    tiny("vit").save_pretrained(tmp_path)
    first, second = (list(fine_tuned_digests(tmp_path)) for _ in range(2))
    script = f"import sys, {__name__} as x; print(*x.fine_tuned_digests(sys.argv[1]))"
    assert first == second == printed_by(script, tmp_path).split()
