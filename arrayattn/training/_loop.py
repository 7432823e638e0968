"""The training loop.

Batches, dropout and the learning rate depend only on the seed and the step. So a resumed run
repeats the uninterrupted one, and any number of processes see the same global batches.
"""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from arrayattn.training._data import Array, spread
from arrayattn.training._devices import World, pick_dtype
from arrayattn.training._errors import InputError, TrainingError, needs_memory
from arrayattn.training._memory import PeakMemory
from arrayattn.training._model import AnyModel, Batch, Examples, in_groups
from arrayattn.training._optimiser import clip_gradients, learning_rate, make_optimiser
from arrayattn.training._settings import MAX_STEPS

_VALIDATIONS = 20  # in a run
_VALIDATION_TOKENS = 65_536
_SAMPLED_BATCHES = 32  # for the costs of a step, since examples may differ in length
_LESS_MEMORY = "--accumulate N takes the same batch in N parts, or make the examples shorter"
_ORDER, _JITTER, _DROPOUT = range(3)  # independent random streams


class Trainer:
    def __init__(
        self,
        model: AnyModel,
        examples: Examples,
        validation: Examples | None,
        world: World,
    ) -> None:
        self.model, self.examples, self.validation, self.world = model, examples, validation, world
        self.settings = settings = model.settings
        self.network = model.network
        parts = world.size * settings.accumulate
        if settings.batch < parts:
            raise InputError(
                f"a batch of {settings.batch} cannot be cut into {parts} parts "
                f"({world.size} processes × accumulate {settings.accumulate})"
            )
        edges = [settings.batch * part // parts for part in range(parts + 1)]
        self._own_rows = [slice(*rows) for rows in pairwise(edges)][world.rank :: world.size]
        steps = settings.steps or settings.epochs * examples.size / settings.batch
        if steps > MAX_STEPS:
            raise InputError(f"{settings.epochs:g} epochs pass the limit of {MAX_STEPS:,} steps")
        self.steps: int = math.ceil(steps)
        self.optimiser = make_optimiser(self.network, settings)
        device = self.network.device
        self.dtype = pick_dtype(settings.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self._parallel = DistributedDataParallel(self.network) if world.size > 1 else None

        self.done = 0
        self.seconds = 0.0
        self.losses = torch.full((self.steps, 2), math.nan)  # training and validation, by step
        self.best: dict[str, Tensor] = {}  # the weights with the lowest validation loss

    def run(self, after_step: Callable[[], None]) -> None:
        """Take the remaining steps."""
        device = self.network.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            while self.done < self.steps:
                started = time.perf_counter()
                with needs_memory(f"taking step {self.done + 1}", _LESS_MEMORY):
                    self.losses[self.done, 0] = self.step(self.done)
                self.seconds += time.perf_counter() - started
                self.done += 1
                if self.done % math.ceil(self.steps / _VALIDATIONS) == 0 or self.done == self.steps:
                    self._validate()
                after_step()
        self.network.eval()

    def batch(self, step: int) -> Batch:
        """The next examples of an endless stream of shuffled epochs."""
        seed, size = self.settings.seed, self.settings.batch
        epochs, places = np.divmod(step * size + np.arange(size), self.examples.size)
        indices = np.concatenate(
            [
                _shuffled(seed, int(epoch), self.examples.size)[places[epochs == epoch]]
                for epoch in np.unique(epochs)
            ]
        )
        return self.examples.batch(indices, np.random.default_rng([seed, _JITTER, step]))

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.network.device.type, self.dtype if mixed else None, mixed)

    def step(self, step: int) -> float:
        """One update. Returns the batch's mean loss, without penalties."""
        settings, device = self.settings, self.network.device
        if not self.network.training:
            self.network.train()
        if settings.dropout or any(layer.dropout for layer in self.network.attentions):
            stream = np.random.default_rng([settings.seed, _DROPOUT, step, self.world.rank])
            torch.manual_seed(int(stream.integers(2**63)))
        batch = self.batch(step)
        scored = max(batch.scored, 1)
        total = torch.zeros((), device=device)
        self.optimiser.zero_grad()
        for rows in self._own_rows:
            waiting = self._parallel if rows is not self._own_rows[-1] else None
            with waiting.no_sync() if waiting else nullcontext():
                with self.autocast():
                    outputs, penalty = (self._parallel or self.network)(batch.inputs.rows(rows))
                # Each part adds its share of the global mean; DDP then divides by the processes.
                loss = self.model._loss(outputs, batch.targets[rows].to(device)) / scored
                objective = (loss + penalty.sum() / settings.batch) * self.world.size
                self.scaler.scale(objective).backward()
            total += loss.detach() * self.world.size

        self.scaler.unscale_(self.optimiser)
        norm = clip_gradients(self.network, self.optimiser, settings.clip)
        mean_loss = self.world.mean(total).item()
        if not math.isfinite(mean_loss):
            raise TrainingError(f"the loss is {mean_loss} at step {step + 1}")
        # In float16, overflow is how the scaler finds its range: it skips that update.
        if not self.scaler.is_enabled() and not norm.isfinite():
            raise TrainingError(f"the gradient's norm is {norm.item()} at step {step + 1}")
        for group in self.optimiser.param_groups:
            group["lr"] = group["rate"] * learning_rate(settings, step, self.steps)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return mean_loss

    def costs(self) -> dict[str, int]:
        """A finished run's tokens a second, less padding, and the bytes that a step holds."""
        tokens, largest = [], self.batch(0)
        for batch in map(self.batch, map(int, spread(self.steps, _SAMPLED_BATCHES))):
            x, mask = batch.inputs.x, batch.inputs.key_mask
            shape = x.shape[: 2 + self.network.layout.pairs]
            tokens.append(math.prod(shape) if mask is None else int(mask.sum()))
            largest = batch if x.numel() > largest.inputs.x.numel() else largest
        rows, device = self._own_rows[-1], self.network.device
        weights = [p for p in self.network.parameters() if p.requires_grad]
        held = [weights, *(list(moments.values()) for moments in self.optimiser.state.values())]
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            needs_memory("measuring a step", _LESS_MEMORY),
            PeakMemory(held) as memory,
        ):
            with self.autocast():
                outputs, penalty = self.network.train()(largest.inputs.rows(rows))
            loss = self.model._loss(outputs, largest.targets[rows].to(device)) + penalty.sum()
            # Not `backward`, for which the other processes would have to come along.
            torch.autograd.grad(loss, weights, allow_unused=True)
        self.network.eval()
        rate = round(np.mean(tokens) * self.steps / max(self.seconds, 1e-9))
        return {"tokens_per_second": rate, "peak_memory": memory.peak}

    def _validate(self) -> None:
        if self.validation is None or self.world.rank != 0:
            return
        length = self.network.layout.length
        chosen = spread(self.validation.size, max(_VALIDATION_TOKENS // length, 256))
        total, scored = 0.0, 0
        with self.model._inference():
            for indices in in_groups(chosen, length):
                batch = self.validation.batch(indices, None)
                outputs, _ = self.network(batch.inputs)
                total += self.model._loss(outputs, batch.targets.to(outputs.device)).item()
                scored += batch.scored
        self.losses[self.done - 1, 1] = total / max(scored, 1)
        if self.best_step == self.done:
            self.best = {name: w.cpu().clone() for name, w in self.network.state_dict().items()}

    @property
    def best_step(self) -> int | None:
        measured = self.losses[:, 1]
        if not measured.isfinite().any():
            return None
        return int(measured.nan_to_num(math.inf).argmin()) + 1


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, size: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
