"""One pre-norm Transformer for every task. Shape letters: B batch, N tokens, W width."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import arrayattn as aa
from arrayattn.training._attention import Mechanism
from arrayattn.training._data import Array
from arrayattn.training._errors import InputError
from arrayattn.training._settings import Settings

MAX_WEIGHTS = 2 * 10**9  # 32 GB with gradients and Adam's moments


class Layout(NamedTuple):
    """What a task asks of the network."""

    inputs: int  # features of a token, or the size of the vocabulary
    outputs: int
    length: int  # the most tokens in a training example
    tokens: bool = False  # inputs are indices into the vocabulary
    causal: bool = False  # an output for each token; otherwise one, from the tokens' mean
    pairs: bool = False  # an example is two sequences, which are encoded apart and then compared


class Inputs(NamedTuple):
    x: Tensor  # (B, N) indices or (B, N, features); (B, 2, N) for pairs; (B, N, 2) indices add up
    key_mask: Tensor | None = None  # (B, N) or (B, 2, N); False is padding
    times: Array | None = None  # (B, N) float64, with gaps near 1; NumPy, since MPS has no float64
    segments: Tensor | None = None  # (B, N); a new document starts wherever the value changes

    def rows(self, rows: slice) -> "Inputs":
        return Inputs._make(None if part is None else part[rows] for part in self)


class Block(nn.Module):
    def __init__(self, settings: Settings, mechanism: Mechanism, causal: bool, impl: str) -> None:
        super().__init__()
        width, hidden = settings.width, settings.width * settings.expansion
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _attention_layer(settings, mechanism, causal, impl)
        self.penalty_weight = mechanism.penalty
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.dropout = nn.Dropout(settings.dropout)

    def forward(
        self, x: Tensor, inputs: Inputs, state: aa.DecodeState | None
    ) -> tuple[Tensor, Tensor | float]:
        penalised = self.training and self.penalty_weight > 0
        result = self.attention(
            self.attention_norm(x),
            key_mask=inputs.key_mask,
            segments=inputs.segments,
            times=inputs.times if self.attention.takes_times else None,
            return_penalty=penalised,
            state=state,
        )
        attended, penalty = result if penalised else (result, 0.0)
        x = x + self.dropout(attended)
        return x + self.dropout(self.mlp(self.mlp_norm(x))), self.penalty_weight * penalty


class Transformer(nn.Module):
    def __init__(
        self, settings: Settings, mechanisms: Sequence[Mechanism], layout: Layout, impl: str
    ) -> None:
        super().__init__()
        _check_size(settings, mechanisms, layout)
        width = settings.width
        self.layout, self.mechanisms = layout, mechanisms
        known = (mechanism.choice.layer.knows_positions for mechanism in mechanisms)
        self.positions = positions_to_add(settings, known)
        self.embedding = (nn.Embedding if layout.tokens else nn.Linear)(layout.inputs, width)
        if self.positions == "learned":
            self.position_table = nn.Parameter(0.2 * torch.randn(layout.length, width))
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings, m, layout.causal, impl) for m in mechanisms)
        self.norm = nn.LayerNorm(width)
        if layout.pairs:
            self.comparison = nn.Sequential(nn.Linear(4 * width, width), nn.GELU())
        self.head = nn.Linear(width, layout.outputs)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def attentions(self) -> list[Any]:
        """The attention layers, in order."""
        return [block.attention for block in self.blocks]

    def forward(
        self, inputs: Inputs, states: Sequence[aa.DecodeState] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and each example's weighted penalty, which is zero outside training."""
        features, penalty = self.features(inputs, states)
        return self.head(features), penalty

    def features(
        self, inputs: Inputs, states: Sequence[aa.DecodeState] | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the head reads: (B, N, W) when causal, and otherwise (B, W)."""
        if not self.layout.pairs:
            return self._encode(inputs, states)
        masks = None if inputs.key_mask is None else inputs.key_mask.flatten(0, 1)
        encoded, penalty = self._encode(Inputs(inputs.x.flatten(0, 1), masks), states)
        one, other = encoded[::2], encoded[1::2]
        compared = self.comparison(torch.cat([one, other, one * other, one - other], dim=1))
        return compared, (penalty[::2] + penalty[1::2]) / 2

    def _encode(
        self, inputs: Inputs, states: Sequence[aa.DecodeState] | None
    ) -> tuple[Tensor, Tensor]:
        inputs = Inputs(*(x.to(self.device) if isinstance(x, Tensor) else x for x in inputs))  # type: ignore[arg-type]
        key_mask = inputs.key_mask
        x = self._embed(inputs, start=states[0].length if states else 0)
        penalty = x.new_zeros(len(x), dtype=torch.float32)
        for index, block in enumerate(self.blocks):
            x, block_penalty = block(x, inputs, states[index] if states else None)
            penalty = penalty + block_penalty
        x = self.norm(x)
        if self.layout.causal:
            return x, penalty
        if key_mask is None:
            return x.mean(dim=1), penalty
        return x.where(key_mask[..., None], 0).sum(dim=1) / key_mask.sum(1, keepdim=True), penalty

    def _embed(self, inputs: Inputs, start: int) -> Tensor:
        x = self.embedding(inputs.x).float()
        x = x.sum(dim=2) if x.ndim == 4 else x
        stop = start + x.shape[1]
        self.check_length(stop)
        places = slice(None) if inputs.segments is None else places_in_documents(inputs.segments)
        if self.positions == "learned":
            x = x + self.position_table[start:stop][places]
        elif self.positions == "sinusoidal":
            times = np.arange(start, stop) if inputs.times is None else inputs.times
            x = x + sinusoids(times, x.shape[2]).to(self.device)[places]
        embedded: Tensor = self.dropout(x)
        return embedded

    def check_length(self, length: int) -> None:
        if self.positions == "learned" and length > self.layout.length:
            raise InputError(
                f"learned positions end at the training length, {self.layout.length}, "
                f"and {length} tokens are needed"
            )
        for mechanism in self.mechanisms:
            if length > (mechanism.longest or length):
                raise InputError(
                    f"{mechanism.name}:length={mechanism.longest} is too small for {length} tokens"
                )

    @torch.no_grad()
    def paths(self, inputs: Inputs) -> list[str]:
        """The code path that each layer's attention takes for these inputs."""
        found = []

        def explain(layer: Any, args: tuple[Tensor], options: dict[str, Any]) -> None:
            given = {name: options[name] for name in ("key_mask", "times", "segments")}
            call, arrays, keywords = layer.bind(*args, **given)
            found.append(aa.explain(call, *arrays, **keywords).path)

        hooks = [a.register_forward_pre_hook(explain, with_kwargs=True) for a in self.attentions]
        try:
            self.features(inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return found


def positions_to_add(settings: Settings, layers_know_them: Iterable[bool]) -> str:
    if settings.positions != "auto":
        return settings.positions
    return "none" if any(layers_know_them) else "sinusoidal"


def _attention_layer(settings: Settings, mechanism: Mechanism, causal: bool, impl: str) -> Any:
    shared = {"head_width": settings.head_width, "causal": causal, "impl": impl}
    try:
        with np.errstate(over="ignore"):
            layer = mechanism.choice.build(settings.width, settings.heads, **shared)
    except ValueError as error:
        raise InputError(str(error)) from error
    if not all(weight.isfinite().all() for weight in layer.state_dict().values()):
        raise InputError(f"{mechanism.name}: {mechanism.options} makes weights that are not finite")
    return layer


def _check_size(settings: Settings, mechanisms: Sequence[Mechanism], layout: Layout) -> None:
    width = settings.width
    head_width = settings.head_width or width // settings.heads
    weights = sum(m.main_weights(width, settings.heads, head_width) for m in mechanisms)
    weights += settings.layers * 2 * settings.expansion * width**2
    weights += width * (layout.inputs + layout.outputs)
    if weights > MAX_WEIGHTS:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_WEIGHTS:,}")


def places_in_documents(segments: Tensor) -> Tensor:
    places = torch.arange(segments.shape[1], device=segments.device)
    begins = segments.diff(dim=1, prepend=segments[:, :1]) != 0
    return places - (places * begins).cummax(dim=1).values


def sinusoids(times: Array, width: int) -> Tensor:
    frequencies = 10_000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.from_numpy(times)[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)[..., :width].float()
