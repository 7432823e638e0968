"""Image classification with a ViT, scored clean, under noise and under attack."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from arrayattn.layers._choices import Layers
from arrayattn.training._attention import Mechanism
from arrayattn.training._data import MAX_LENGTH, Array, Images, is_path, spread
from arrayattn.training._data.embedded import digit_images
from arrayattn.training._errors import InputError
from arrayattn.training._model import Batch, Examples, Metrics, Model, NamedColumns, in_groups
from arrayattn.training._network import Inputs, Layout
from arrayattn.training._readers.images import read_images
from arrayattn.training._settings import Record, Settings
from arrayattn.training._tasks import corruptions
from arrayattn.training._tasks.classes import (
    Classes,
    Prediction,
    accuracies,
    class_indices,
    classes_of,
    hits,
    prediction,
    prediction_columns,
    sample,
)
from arrayattn.training._tasks.scaling import Level, Scale, mean_and_deviation

_PIXELS_FOR_STATISTICS = 2**22


class ImageSettings(Settings):
    defaults: ClassVar[dict[str, Any]] = {
        "positions": "learned",
        "batch": 32,
        "learning_rate": 3e-3,
    }
    paper: ClassVar[dict[str, Any]] = {
        "image_size": 224,
        "patch": 16,
        "layers": 12,
        "width": 192,
        "heads": 3,
        "batch": 256,
        "epochs": 300,
        "learning_rate": 5e-4,
        "weight_decay": 0.05,
    }
    for_evaluation = (
        "eval_limit",
        "gaussian_noise",
        "impulse_noise",
        "attack_limit",
        "epsilon",
        "pgd_steps",
    )

    patch: int | None = Field(None, ge=1, description="a token's side in pixels, if not automatic")
    image_size: int | None = Field(None, ge=1, le=4096, description="crop picture files to this")
    eval_limit: int = Field(10_000, ge=0, description="test images to score; 0 for all")
    gaussian_noise: float = Field(0.2, ge=0, description="its deviation, for pixels from 0 to 1")
    impulse_noise: float = Field(0.1, ge=0, le=1, description="share of values set to 0 or 1")
    attack_limit: int = Field(1000, ge=0, description="scored images to attack; 0 for all")
    epsilon: float = Field(0.05, ge=0, le=1, description="most that FGSM and PGD move a pixel")
    pgd_steps: int = Field(10, ge=1, description="iterations of PGD")


class ImagePreparation(Record):
    labels: Classes
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]  # height, width, channels
    patch: PositiveInt
    mean: list[Level]
    deviation: list[Scale]

    def model_post_init(self, _: object) -> None:
        if not self.shape[2] == len(self.mean) == len(self.deviation):
            raise ValueError("each channel needs a mean and a deviation")


class ImageModel(Model[ImageSettings, ImagePreparation, Images]):
    """A vision Transformer, from an .npz file or a folder for each class."""

    task = "images"
    _baseline = ("softmax:symmetric=true", "rpc/softmax")
    _settings_type = ImageSettings
    _preparation_type = ImagePreparation

    def predict(self, data: Any) -> Prediction:
        """The class of each image of a file, a folder or an array."""
        images = self._take_to_predict(data, {})[0]
        self._check_shape(images)
        with self._inference():
            logits = self._outputs(images, np.arange(len(images)), lambda pixels, _: pixels)
        return prediction(torch.from_numpy(logits).softmax(1).numpy(), self.preparation.labels)

    def _predicted_columns(self, source: Any, **options: Any) -> NamedColumns:
        cases = self._take_to_predict(source, options)[0]
        return prediction_columns(self.predict(cases), cases.names)

    def logits(self, pixels: Tensor) -> Tensor:
        """Differentiable, from floats between 0 and 1 of shape (batch, height, width, channels)."""
        shape = self.preparation.shape
        if not (torch.is_tensor(pixels) and pixels.is_floating_point()):
            raise InputError("pixels must be a tensor of floats between 0 and 1")
        if pixels.shape[1:] != shape:
            raise InputError(f"pixels has shape {tuple(pixels.shape)}; expected (batch, *{shape})")
        outputs: Tensor = self.network(self._patches(pixels.float()))[0]
        return outputs

    def _mechanisms(self, layers: Layers) -> list[Mechanism]:
        """Beside RPC, the other layers use their keys as queries too: the paper's SymViT."""
        mechanisms = super()._mechanisms(layers)
        if any(mechanism.name == "rpc" for mechanism in mechanisms):
            for mechanism in mechanisms:
                if mechanism.name in ("softmax", "scaled"):
                    mechanism.options.setdefault("symmetric", True)
        return mechanisms

    def _layout(self) -> Layout:
        (height, width, channels), patch = self.preparation.shape, self.preparation.patch
        tokens = math.ceil(height / patch) * math.ceil(width / patch)
        if tokens > MAX_LENGTH:
            raise InputError(f"patch {patch} makes {tokens:,} tokens; the limit is {MAX_LENGTH:,}")
        return Layout(patch * patch * channels, len(self.preparation.labels), tokens)

    @classmethod
    def _read_one(
        cls, source: Any, settings: ImageSettings, like: Images | ImagePreparation | None = None
    ) -> list[Images]:
        if source is None:
            return [digit_images()]
        channels = None
        if like is not None:
            channels = (like.pixels.shape if isinstance(like, Images) else like.shape)[-1]
        if is_path(source):
            return read_images(Path(source), size=settings.image_size, channels=channels)
        if isinstance(source, Images):
            return [source]
        return [Images(*source) if isinstance(source, tuple) else Images(source)]

    @classmethod
    def _prepare(
        cls, settings: ImageSettings, train: Images, earlier: ImagePreparation | None = None
    ) -> ImagePreparation:
        _, height, width, channels = train.pixels.shape
        if settings.image_size and (height, width) != (settings.image_size,) * 2:
            raise InputError(
                f"image_size resizes picture files only, and {train.name} has arrays of "
                f"{height} × {width}"
            )
        side = max(height, width)
        if settings.patch and settings.patch > side:
            raise InputError(
                f"patch {settings.patch} is larger than the images, {height} × {width}"
            )
        chosen = spread(len(train), max(1, _PIXELS_FOR_STATISTICS // (height * width)))
        mean, deviation = mean_and_deviation(train.unit(chosen).reshape(-1, channels).astype(float))
        patch = earlier.patch if earlier else max(2, math.ceil(side / 8))
        if earlier and earlier.shape[2] == channels:
            mean, deviation = earlier.mean, earlier.deviation
        return ImagePreparation(
            labels=classes_of(train, earlier.labels if earlier else []),
            shape=(height, width, channels),
            patch=settings.patch or patch,
            mean=mean,
            deviation=deviation,
        )

    def _patches(self, pixels: Tensor) -> Inputs:
        known, patch = self.preparation, self.preparation.patch
        x = (pixels - pixels.new_tensor(known.mean)) / pixels.new_tensor(known.deviation)
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % patch, 0, -x.shape[1] % patch))
        grid = x.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3)
        return Inputs(grid.flatten(3).flatten(1, 2))

    def _check_shape(self, data: Images) -> None:
        if data.pixels.shape[1:] != self.preparation.shape:
            raise InputError(
                f"{data.name} has (height, width, channels) {data.pixels.shape[1:]}, "
                f"and the training images had {self.preparation.shape}"
            )

    def _examples(self, data: Images) -> Examples:
        self._check_shape(data)
        truth = torch.from_numpy(class_indices(data, self.preparation.labels))
        return Examples(
            len(data), lambda i, _: Batch(self._patches(torch.from_numpy(data.unit(i))), truth[i])
        )

    def _measure(self, data: Images, settings: ImageSettings) -> Metrics:
        truth = class_indices(data, self.preparation.labels)
        chosen = sample(len(data), settings.eval_limit)
        attacked = sample(len(chosen), settings.attack_limit)

        def accuracy(indices: Array, corrupt: Callable[[Tensor, Array], Tensor]) -> float:
            return float(hits(self._outputs(data, indices, corrupt), truth[indices]).mean())

        def attack(method: Callable[..., Tensor], **options: Any) -> float:
            def corrupt(pixels: Tensor, indices: Array) -> Tensor:
                labels = torch.from_numpy(truth[indices]).to(pixels.device)
                return method(self.logits, pixels, labels, settings.epsilon, **options)

            return accuracy(chosen[attacked], corrupt)

        clean = self._outputs(data, chosen, lambda pixels, _: pixels)
        rng = np.random.default_rng(0)  # the same noise for every model
        return accuracies(clean, truth[chosen]) | {
            "accuracy_gaussian": accuracy(
                chosen, lambda x, _: corruptions.gaussian(x, settings.gaussian_noise, rng)
            ),
            "accuracy_impulse": accuracy(
                chosen, lambda x, _: corruptions.impulse(x, settings.impulse_noise, rng)
            ),
            "accuracy_before_attack": float(hits(clean, truth[chosen])[attacked].mean()),
            "accuracy_fgsm": attack(corruptions.fgsm),
            "accuracy_pgd": attack(corruptions.pgd, steps=settings.pgd_steps, rng=rng),
            "attacked_cases": len(attacked),
        }

    def _outputs(
        self, data: Images, chosen: Array, corrupt: Callable[[Tensor, Array], Tensor]
    ) -> Array:
        parts = []
        for indices in in_groups(chosen, self.network.layout.length):
            pixels = torch.from_numpy(data.unit(indices)).to(self.network.device)
            parts.append(self.logits(corrupt(pixels, indices)).cpu())
        return torch.cat(parts).numpy()
