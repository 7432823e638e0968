"""Language modelling, scored at and beyond the training length."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

import arrayattn as aa
from arrayattn.layers._choices import Layers
from arrayattn.layers.torch import LAYERS
from arrayattn.training._data import MAX_LENGTH, Array, Corpus, is_path, listing, spread
from arrayattn.training._data.embedded import python_reference
from arrayattn.training._errors import InputError
from arrayattn.training._model import (
    UNSCORED,
    Batch,
    Examples,
    Metrics,
    Model,
    NamedColumns,
    in_groups,
)
from arrayattn.training._network import Inputs, Layout, places_in_documents
from arrayattn.training._readers.text import read_corpus
from arrayattn.training._settings import Record, Settings, checked
from arrayattn.training._tokens import Vocabulary, fetch_tokenizer

_LOGITS_AT_ONCE = 2**24


class TextSettings(Settings):
    defaults: ClassVar[dict[str, Any]] = {
        "attention": "sc-rfa",
        "width": 128,
        "positions": "auto",
        "batch": 12,
        "learning_rate": 6e-3,  # between RoPE's better rate and SC-RFA's, to favour neither
        "test_share": 0.1,
    }
    paper: ClassVar[dict[str, Any]] = {
        "tokens": "gpt2",
        "length": 512,
        "layers": 6,
        "width": 256,
        "heads": 8,
        "head_width": 64,
        "batch": 16,
        "epochs": 15,
        "learning_rate": 1e-3,
        "weight_decay": 0.0,
        "eval_limit": 0,
    }
    for_evaluation = ("eval_lengths", "eval_limit", "swap_rate")
    fixed_by_init = (*Settings.fixed_by_init, "tokens")

    tokens: str = Field("bytes", description="bytes, gpt2, or a byte-level tokenizer.json")
    length: int = Field(128, ge=1, le=MAX_LENGTH, description="tokens in a training window")
    eval_lengths: list[Annotated[int, Field(ge=1, le=16 * MAX_LENGTH)]] | None = Field(
        None, min_length=1, description="if not 1, 2, 4 and 8 times the training length"
    )
    eval_limit: int = Field(131_072, ge=0, description="test tokens to score; 0 for all")
    swap_rate: float = Field(0.05, ge=0, le=1, description="share of words swapped; 0 skips this")

    @property
    def lengths(self) -> list[int]:
        return sorted(set(self.eval_lengths or [self.length * times for times in (1, 2, 4, 8)]))


class TextPreparation(Record):
    tokenizer: str | None  # its JSON; None for bytes


class Sampling(Record):
    count: int = Field(200, ge=0, le=16 * MAX_LENGTH, description="tokens to add")
    temperature: float = Field(0.8, ge=0, description="0 takes the likeliest token")
    top_k: int | None = Field(None, ge=1, description="draw from this many likeliest tokens")
    horizon: int | None = Field(None, ge=1, description="positions that RFA layers remember")
    seed: int = Field(0, ge=0, lt=2**63, description="for the draws")


class TextModel(Model[TextSettings, TextPreparation, Corpus]):
    """A causal language model on text, read as bytes or GPT-2 tokens."""

    task = "text"
    _baseline = ("rope", "sc-rfa")
    _settings_type = TextSettings
    _preparation_type = TextPreparation

    def __init__(
        self,
        settings: TextSettings,
        preparation: TextPreparation,
        impl: str = "auto",
        layers: Layers = LAYERS,
    ) -> None:
        self._vocabulary = Vocabulary(preparation.tokenizer)
        super().__init__(settings, preparation, impl, layers)

    def predict(self, prompt: str, *, count: int = 10) -> list[tuple[str, float]]:
        """The `count` likeliest next tokens, with their probabilities."""
        count = checked(Sampling, {"count": count}).count
        with self._inference():
            features, _ = self.network.features(Inputs(self._prompt(prompt)))
            chances = self.network.head(features[0, -1]).softmax(0)
        best = chances.topk(min(count, len(chances)))
        texts = [self._vocabulary.decode([token]) for token in best.indices.tolist()]
        return list(zip(texts, best.values.tolist(), strict=True))

    def _predicted_columns(self, source: Any, **options: Any) -> NamedColumns:
        corpus = self._take_to_predict(source, options)[0]
        # A window of the training length, which every mechanism handles well.
        last_document = corpus.content[corpus.breaks.max(initial=0) :]
        tokens = self._vocabulary.encode(last_document)[-self.settings.length :]
        texts, chances = zip(*self.predict(self._vocabulary.decode(tokens)), strict=True)
        return [("token", texts), ("probability", chances)]

    def generate(self, prompt: str = "\n", **options: Any) -> str:
        """Text that follows `prompt`. The options: count, temperature, top_k, horizon, seed."""
        sampling = checked(Sampling, options)
        mechanisms = self.network.mechanisms
        filters = [mechanism.is_filter for mechanism in mechanisms]
        if sampling.horizon and not any(filters):
            raise InputError("horizon is for RFA layers, and this model has none")
        if sampling.horizon and any(m.is_filter and m.options.get("window") for m in mechanisms):
            raise InputError("horizon cannot apply to an RFA layer that has a window")
        states = [aa.DecodeState(horizon=sampling.horizon if rfa else None) for rfa in filters]
        generator = torch.Generator().manual_seed(sampling.seed)
        new = self._prompt(prompt)
        self.network.check_length(new.shape[1] + sampling.count - 1)
        tokens: list[int] = []
        with self._inference():
            for _ in range(sampling.count):
                features, _ = self.network.features(Inputs(new), states)
                tokens.append(_draw(self.network.head(features[0, -1]).cpu(), sampling, generator))
                new = torch.tensor([tokens[-1:]])
        return self._vocabulary.decode(tokens)

    def logits(self, tokens: Tensor) -> Tensor:
        """For the token after each of `tokens`, which are integers of shape (batch, length)."""
        if not torch.is_tensor(tokens) or tokens.ndim != 2 or tokens.is_floating_point():
            raise InputError(
                f"tokens must be an integer tensor (batch, length), got {tokens!r:.60}"
            )
        tokens, known = tokens.long(), self.network.layout.inputs
        if ((tokens < 0) | (tokens >= known)).any():
            raise InputError(f"tokens must lie between 0 and {known - 1}")
        outputs: Tensor = self.network(Inputs(tokens))[0]
        return outputs

    def _prompt(self, prompt: str) -> Tensor:
        if not isinstance(prompt, str):
            raise InputError(f"the prompt must be a str, got {prompt!r:.60}")
        tokens = self._vocabulary.encode(np.frombuffer(prompt.encode(errors="replace"), np.uint8))
        if not 0 < len(tokens) <= MAX_LENGTH:
            raise InputError(
                f"the prompt has {len(tokens)} tokens; the limits are 1 to {MAX_LENGTH}"
            )
        return torch.from_numpy(tokens.astype(np.int64))[None]

    def _layout(self) -> Layout:
        size = len(self._vocabulary)
        return Layout(size, size, self.settings.length, tokens=True, causal=True)

    @classmethod
    def _sources(cls, source: Any) -> list[Any]:
        listed = source if isinstance(source, list | tuple) and source else [source]
        if any(isinstance(x, str) and "\n" in x for x in listed):
            raise InputError("a str is a file's path; pass text itself as bytes, text.encode()")
        return [super()._sources(listed)] if all(map(is_path, listed)) else list(listed)

    @classmethod
    def _read_one(cls, source: Any, settings: TextSettings, like: object = None) -> list[Corpus]:
        if source is None:
            return [python_reference()]
        if isinstance(source, list) and source and all(map(is_path, source)):
            return [read_corpus(list(map(Path, source)), listing(source, 3))]
        if isinstance(source, bytes | bytearray):
            source = np.frombuffer(source, np.uint8)
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim == 1:
            source = Corpus(source)
        if not isinstance(source, Corpus):
            raise InputError(f"expected paths, bytes or 1-D uint8 arrays, got {source!r:.60}")
        return [source]

    @classmethod
    def _prepare(
        cls, settings: TextSettings, train: Corpus, earlier: TextPreparation | None = None
    ) -> TextPreparation:
        return earlier or TextPreparation(tokenizer=fetch_tokenizer(settings.tokens))

    def _tokens(self, data: Corpus, length: int, advice: str) -> tuple[Array, Array]:
        tokens, breaks = self._vocabulary.encode_documents(data.content, data.breaks)
        if len(tokens) <= length:
            raise InputError(
                f"{data.name} is shorter than one window: it has {len(tokens):,} tokens and needs "
                f"{length + 1:,}; give more text, or {advice}"
            )
        return tokens, breaks

    def _examples(self, data: Corpus) -> Examples:
        length = self.settings.length
        tokens, breaks = self._tokens(data, length, "a shorter --length")
        starts = len(tokens) - length

        def batch(indices: Array, rng: np.random.Generator | None) -> Batch:
            shifts = 0 if rng is None else rng.integers(length, size=len(indices))
            return _batch(*_windows(tokens, breaks, (indices * length + shifts) % starts, length))

        return Examples(math.ceil(starts / length), batch)

    def _check(self, data: Corpus, settings: TextSettings) -> None:
        longest = settings.lengths[-1]
        self._tokens(data, longest, "shorter --eval-lengths")
        if 0 < settings.eval_limit < longest:
            raise InputError(f"eval_limit {settings.eval_limit} is less than the length {longest}")
        try:
            self.network.check_length(longest)
        except InputError as error:
            raise InputError(f"{error}; choose --eval-lengths that fit") from None

    def _measure(self, data: Corpus, settings: TextSettings) -> Metrics:
        """Every length scores the same tokens: blocks of the longest, spread over the text."""
        tokens, breaks = self._vocabulary.encode_documents(data.content, data.breaks)
        longest = settings.lengths[-1]
        chosen = spread((len(tokens) - 1) // longest, settings.eval_limit // longest)
        blocks, documents = _windows(tokens, breaks, chosen * longest, longest)
        versions = {"test": blocks}
        if settings.swap_rate:
            rng = np.random.default_rng(0)  # the same swaps for every model
            starts = np.ones(blocks.shape, bool)
            starts[:, 1:] = False if documents is None else np.diff(documents) != 0
            pieces = np.split(blocks.ravel(), np.flatnonzero(starts)[1:])
            swapped = [self._vocabulary.swap_words(x, settings.swap_rate, rng) for x in pieces]
            versions["swapped"] = np.concatenate(swapped).reshape(blocks.shape)
        metrics: Metrics = {}
        for name, blocks in versions.items():
            targets = _batch(blocks, documents).targets.numpy()
            if not (targets := targets[targets != UNSCORED]).size:
                raise InputError(f"{data.name} has no document of more than one token")
            size = int(self._vocabulary.sizes[targets].sum())
            losses = {str(n): self._nats(blocks, documents, n) for n in settings.lengths}
            nats = {n: float(x.sum()) for n, x in losses.items()}
            if name == "test":
                by_position = _by_position(losses[str(longest)], _batch(blocks, documents))
            metrics[f"{name}_bits_per_byte"] = {n: x / math.log(2) / size for n, x in nats.items()}
            with np.errstate(over="ignore"):  # an infinite result is reported as null
                metrics[f"{name}_perplexity"] = {
                    n: float(np.exp(x / targets.size)) for n, x in nats.items()
                }
        return metrics | {
            "by_position": by_position,
            "scored_tokens": targets.size,
            "scored_bytes": size,
        }

    def _nats(self, blocks: Array, documents: Array | None, length: int) -> Array:
        """Each target's loss, with the blocks cut into windows that start without context."""
        nats = np.zeros(blocks[:, 1:].shape)
        rows = max(1, _LOGITS_AT_ONCE // len(self._vocabulary))
        for start in range(0, blocks.shape[1] - 1, length):
            for indices in in_groups(np.arange(len(blocks)), length):
                part = indices, slice(start, start + length + 1)
                batch = _batch(blocks[part], None if documents is None else documents[part])
                features, _ = self.network.features(batch.inputs)
                targets = batch.targets.flatten().to(features.device)
                parts = zip(features.flatten(0, 1).split(rows), targets.split(rows), strict=True)
                each = [cross_entropy(self.network.head(x), y, reduction="none") for x, y in parts]
                found = torch.cat(each).view_as(batch.targets).cpu()
                nats[indices, start : start + length] = found.numpy()
        return nats


def _by_position(nats: Array, batch: Batch) -> Metrics:
    """The mean loss by the tokens of context in the document: 1, 2, 3 to 4, 5 to 8 and so on."""
    segments, scored = batch.inputs.segments, (batch.targets != UNSCORED).numpy()
    places = np.arange(nats.shape[1]) if segments is None else places_in_documents(segments).numpy()
    ends = np.minimum(2 ** np.ceil(np.log2(places + 1)).astype(int), nats.shape[1])
    ends, nats = np.broadcast_to(ends, nats.shape)[scored], nats[scored]
    return {
        str(end): {"loss": float(nats[ends == end].mean()), "tokens": int((ends == end).sum())}
        for end in np.unique(ends)
    }


def _windows(
    tokens: Array, breaks: Array, starts: Array, length: int
) -> tuple[Array, Array | None]:
    """`length` inputs and the last one's target; and each one's document, if there are several."""
    places = starts[:, None] + np.arange(length + 1)
    documents = np.searchsorted(breaks, places, "right") if len(breaks) else None
    return np.asarray(tokens[places], np.int64), documents


def _batch(windows: Array, documents: Array | None) -> Batch:
    """No token sees another document, and the first of each is not predicted."""
    tokens = torch.from_numpy(windows)
    if documents is None:
        return Batch(Inputs(tokens[:, :-1]), tokens[:, 1:])
    segments = torch.from_numpy(documents)
    targets = tokens[:, 1:].where(segments.diff() == 0, UNSCORED)
    return Batch(Inputs(tokens[:, :-1], segments=segments[:, :-1]), targets)


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise InputError("the model's output is not finite")
    if sampling.temperature == 0:
        return int(logits.argmax())
    best = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((best.values - best.values[0]).double() / sampling.temperature).softmax(0)
    return int(best.indices[torch.multinomial(chances, 1, generator=generator)])
