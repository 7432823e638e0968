"""Archives, pictures, and how data is split."""

import cProfile
import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from arrayattn.training import InputError
from arrayattn.training._data import MAX_LENGTH, Corpus, Images, Observations, Series
from arrayattn.training._readers import archives
from arrayattn.training._readers.images import read_images
from tests.training.samples import read_series


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_series_archive_tells_padding_from_missing_values(tmp_path):
    x = np.array([[1, np.nan, 3], [4, 5, np.nan]])
    np.savez(tmp_path / "a.npz", X=x, y=[0, 1], times=[0, 2, 7])
    (series,) = read_series(tmp_path / "a.npz")
    assert_array_equal(series.values[0], [[1], [np.nan], [3]])
    assert_array_equal(series.times[1], [0, 2])
    np.savez(tmp_path / "b.npz", x=x[:, None], y=[0, 1], lengths=[1, 3])
    (series,) = read_series(tmp_path / "b.npz", channels_first=True)
    assert [case.shape for case in series.values] == [(1, 1), (3, 1)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}], object), "y": [0]}, "unpickled"),
        ({"data": np.ones(3)}, "holds data; expected x and y"),
        ({"x": np.ones((2, 3)), "y": [0.5, 1]}, "regression targets"),
        ({"x": np.ones((2, 3)), "y": [0]}, "expected 2 labels"),
        ({"x": np.full((2, 3), np.inf), "y": [0, 1]}, "infinite"),
        ({"x": np.full((2, 3), 1e200), "y": [0, 1]}, "past the limit of 1e"),
        ({"x": np.ones((2, 3)), "y": [1e300, 1]}, "regression targets"),
        ({"x": np.ones((1, MAX_LENGTH + 1), bool), "y": [0]}, "limits are 1 to 65,536"),
    ],
)
def test_bad_archives(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_series(tmp_path / "a.npz")


def test_a_truncated_archive_and_one_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=np.zeros((100, 1000)), y=np.zeros(100))
    monkeypatch.setattr(archives, "MAX_ARRAY_BYTES", 10_000)
    with pytest.raises(InputError, match=r"unpacked.*the limit is"):
        read_series(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"read as a whole, unpickled \.npz"):
        read_series(path)


@pytest.mark.parametrize("shape", [b"(2, 3(", b"(2, 3))", b"(200000, 3000000)"])
def test_an_array_whose_header_is_damaged(tmp_path, shape):
    member = io.BytesIO()
    np.save(member, np.ones((2, 3)))
    damaged = member.getvalue().replace(b"(2, 3), }".ljust(30), (shape + b", }").ljust(30))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", damaged)
    with pytest.raises(InputError, match=r"read as a whole, unpickled \.npz"):
        read_series(tmp_path / "a.npz")


def test_an_optional_array_that_is_damaged_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=[0, 1])
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("lengths.npy", b"no array at all")
    with pytest.raises(InputError, match=r"read as a whole, unpickled \.npz"):
        read_series(tmp_path / "a.npz")


def test_records_are_refused_as_labels():
    with pytest.raises(InputError, match="labels must be numbers or text"):
        Series(np.ones((2, 3, 1)), np.zeros(2, [("kind", "i4"), ("size", "f4")]))


def test_labels_that_are_not_utf_8_are_spelled_out():
    assert Series(np.ones((1, 2)), [b"caf\xe9"]).labels == [r"caf\xe9"]
    assert Series(np.ones((1, 2)), ["caf\udce9"]).labels == [r"caf\udce9"]


def test_a_folder_that_links_to_itself(tmp_path):
    save(tmp_path / "cat" / "1.png", np.zeros((2, 2), np.uint8))
    (tmp_path / "cat" / "all").symlink_to(tmp_path)
    with pytest.raises(InputError, match="all is a link to a folder that holds it"):
        read_images(tmp_path)


def test_a_folder_for_each_class(tmp_path):
    save(tmp_path / "cat" / "grey.png", np.full((4, 6), 10, np.uint8))
    save(tmp_path / "cat" / "sixteen bits.png", np.full((4, 6), 20 * 257, np.uint16))
    save(tmp_path / "dog" / "colour.PNG", np.full((4, 6, 3), [1, 2, 3], np.uint8))
    (tmp_path / "dog" / "._colour.png").write_text("a Mac's resource fork")
    (tmp_path / "dog" / "Thumbs.db").write_text("not a picture")
    (images,) = read_images(tmp_path)
    assert images.labels == ["cat", "cat", "dog"]
    assert images.pixels[:, 0, 0].tolist() == [[10] * 3, [20] * 3, [1, 2, 3]]

    save(tmp_path / "dog" / "large.png", np.zeros((9, 9), np.uint8))
    with pytest.raises(InputError, match=r"large\.png.*--image-size"):
        read_images(tmp_path)
    assert read_images(tmp_path, size=5, channels=1)[0].pixels.shape == (4, 5, 5, 1)

    (tmp_path / "dog" / "broken.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"broken\.jpg cannot be read"):
        read_images(tmp_path, size=5)


def test_train_and_test_folders_are_not_classes(tmp_path):
    for name in ("train/a/1.png", "train/b/1.png", "test/b/1.png"):
        save(tmp_path / name, np.zeros((2, 2), np.uint8))
    assert [part.labels for part in read_images(tmp_path)] == [["a", "b"], ["b"]]


def test_pixels_on_an_unknown_scale_are_refused():
    with pytest.raises(InputError, match="floats from 0 to 1"):
        Images(np.full((1, 2, 2), 255.0))


def test_folds_cover_the_cases_once_and_keep_the_classes_shares():
    series = Series(np.arange(30.0)[:, None], ["rare"] * 6 + ["usual"] * 24)
    seen = []
    for fold in range(3):
        rest, held = series.split(1 / 3, fold)
        assert (held.labels.count("rare"), len(held), len(rest)) == (2, 10, 20)
        assert not {c.item() for c in rest.values} & {c.item() for c in held.values}
        seen += [case.item() for case in held.values]
    assert sorted(seen) == list(range(30))


def test_a_split_makes_no_pass_for_each_class():
    def calls(classes):
        images = Images(np.zeros((2000, 1, 1), np.uint8), np.arange(2000) % classes)
        with cProfile.Profile() as profile:
            images.split(0.2)
        return sum(entry.callcount for entry in profile.getstats())

    few = calls(50)
    assert calls(500) < 2 * few


def test_text_splits_between_characters():
    rest, held = Corpus(np.frombuffer("aébcdéfg".encode(), np.uint8)).split(0.4, 1)
    assert (bytes(rest.content).decode(), bytes(held.content).decode()) == ("aééfg", "bcd")


def test_a_forecast_learns_only_from_before_its_test_rows():
    before, held = Observations(np.arange(10)[::-1], np.ones(10)).split(0.2, 1)
    assert (before.times.tolist(), held.times[held.context[0] :].tolist()) == ([*range(6)], [6, 7])
