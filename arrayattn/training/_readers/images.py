"""Images: `.npz` archives, a folder for each class, or loose files to predict."""

import unicodedata
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from arrayattn.training._data import Array, Images
from arrayattn.training._errors import InputError
from arrayattn.training._readers import limits
from arrayattn.training._readers.archives import read_archive

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def read_images(path: Path, size: int | None = None, channels: int | None = None) -> list[Images]:
    """One set, or a training and a test set. Without `channels`, grey only if all pictures are."""
    if path.suffix.lower() == ".npz":
        return [Images(part["x"], part.get("y"), name=str(path)) for part in read_archive(path)]
    if not path.exists():
        raise InputError(f"{path} does not exist")
    folders = {folder.name.lower(): folder for folder in path.glob("*/")}
    if "train" in folders and any(entry.is_dir() for entry in limits.visible(folders["train"])):
        train = _pictures(folders["train"], size, channels)
        test = next((folders[name] for name in ("test", "val", "valid") if name in folders), None)
        return [train, _pictures(test, size, train.pixels.shape[3])] if test else [train]
    return [_pictures(path, size, channels)]


def _pictures(path: Path, size: int | None, channels: int | None) -> Images:
    if not (files := [x for x in limits.files_under(path) if x.suffix.lower() in _SUFFIXES]):
        raise InputError(f"{path} is no .npz file and holds no pictures ({', '.join(_SUFFIXES)})")
    if 0 < len(loose := [file for file in files if path in (file, file.parent)]) < len(files):
        raise InputError(f"{loose[0]} is in no class's folder")
    decoded = [first := _pixels(files[0], size, channels)]
    limits.check_size(f"{path}, decoded,", len(files) * first[..., 0].size * (channels or 3))
    for file in files[1:]:
        decoded.append(pixels := _pixels(file, size, channels))
        if pixels.shape[:2] != first.shape[:2]:
            found = f"height and width {pixels.shape[:2]}, and {files[0]} has {first.shape[:2]}"
            raise InputError(f"{file} has {found}; --image-size brings them to one size")
    # macOS and Linux may spell one accented name in two ways.
    labels = (unicodedata.normalize("NFC", file.relative_to(path).parts[0]) for file in files)
    whole, names = np.stack(np.broadcast_arrays(*decoded)), list(map(str, files))
    return Images(whole, None if loose else list(labels), names=names, name=str(path))


def _pixels(file: Path, size: int | None, channels: int | None) -> Array:
    strict = warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning)
    with limits.refusing(f"{file} cannot be read as a picture"), strict, Image.open(file) as raw:
        image = ImageOps.exif_transpose(raw)
    grey = channels == 1 if channels else Image.getmodebase(image.mode) == "L"
    if image.mode == "F":
        raise InputError(f"{file} has float pixels; put them in an .npz file, from 0 to 1")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    return np.atleast_3d(np.asarray(ImageOps.fit(image, (size, size)) if size else image))
