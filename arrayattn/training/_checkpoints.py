"""A trainer's state as the named tensors of a checkpoint, and back."""

import torch
from torch import Tensor

from arrayattn.training._errors import InputError, TrainingError
from arrayattn.training._loop import Trainer


def state_of(trainer: Trainer) -> dict[str, Tensor]:
    """All that `restore` needs, by the names that a checkpoint gives them."""
    tensors = {f"weights.{name}": weight for name, weight in trainer.network.state_dict().items()}
    tensors |= {f"best.{name}": weight for name, weight in trainer.best.items()}
    for name, parameter in trainer.network.named_parameters():
        moments = trainer.optimiser.state.get(parameter, {})
        tensors |= {f"optimiser.{name}.{key}": moment for key, moment in moments.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise TrainingError(
            f"the weights or their moments are not finite after step {trainer.done}"
        )
    tensors["losses"] = trainer.losses[: trainer.done]
    tensors["seconds"] = torch.tensor(trainer.seconds, dtype=torch.float64)
    if scaler := trainer.scaler.state_dict():
        tensors["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def restore(trainer: Trainer, tensors: dict[str, Tensor]) -> None:
    _check_state(trainer, tensors)
    trainer.network.load_state_dict(under("weights", tensors))
    trainer.best = under("best", tensors)
    names = {id(parameter): name for name, parameter in trainer.network.named_parameters()}
    ordered = [names[id(p)] for group in trainer.optimiser.param_groups for p in group["params"]]
    moments = {i: under(f"optimiser.{name}", tensors) for i, name in enumerate(ordered)}
    state = {index: found for index, found in moments.items() if found}
    trainer.optimiser.load_state_dict(trainer.optimiser.state_dict() | {"state": state})
    trainer.done = len(tensors["losses"])
    trainer.losses[: trainer.done] = tensors["losses"]
    trainer.seconds = tensors["seconds"].item()
    if "loss_scale" in tensors and trainer.scaler.is_enabled():
        scale, steady_steps = tensors["loss_scale"].tolist()
        saved = {"scale": scale, "_growth_tracker": int(steady_steps)}
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | saved)


def _check_state(trainer: Trainer, tensors: dict[str, Tensor]) -> None:
    """The fused optimiser trusts its moments' shapes, and would write past their ends."""
    done = tensors["losses"].numel() // 2 if "losses" in tensors else 0
    weights = trainer.network.state_dict()
    expected = {f"weights.{name}": weight for name, weight in weights.items()}
    if under("best", tensors):
        expected |= {f"best.{name}": weight for name, weight in weights.items()}
    for name, parameter in trainer.network.named_parameters():
        if under(f"optimiser.{name}", tensors):
            moments = {"exp_avg": parameter, "exp_avg_sq": parameter, "step": torch.zeros(())}
            expected |= {f"optimiser.{name}.{key}": like for key, like in moments.items()}
    expected["losses"] = trainer.losses[:done]
    expected["seconds"] = torch.zeros((), dtype=torch.float64)
    if "loss_scale" in tensors:
        expected["loss_scale"] = torch.zeros(2)
    check_tensors(tensors, expected)
    if not tensors["losses"][:, 0].isfinite().all():
        raise InputError("losses is not finite")
    if negative := [n for n, t in tensors.items() if n.endswith((".step", "_sq")) and t.min() < 0]:
        raise InputError(f"{negative[0]} is negative")


def check_tensors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """The same names, shapes and types, and no NaN where there should be none."""
    if odd := sorted(found.keys() ^ expected.keys()):
        raise InputError(f"{odd[0]} is {'missing' if odd[0] in expected else 'not expected'}")
    for name, like in expected.items():
        tensor = found[name]
        if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
            raise InputError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}; "
                f"expected {like.dtype} of shape {tuple(like.shape)}"
            )
        if name != "losses" and not tensor.isfinite().all():
            raise InputError(f"{name} is not finite")


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
