"""Our stand-ins for the functions that Transformers' recurrent layers call.

Each takes and returns what the stock one does, and uses the stock cache. `seq_idx` numbers the
documents of a packed row, and never comes with a cache.
"""

from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from arrayattn import recurrent_attention

Tensor = torch.Tensor
_NORM_FLOOR = 1e-6  # under the root of q's and k's squared lengths, in every family


def convolve(
    conv1d: torch.nn.Conv1d,
    x: Tensor,
    cache: Any,
    layer_idx: int,
    /,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """The short convolution of (B, C, N). C stays innermost in memory, as the engine reads it."""
    length, dtype, taps = x.shape[-1], x.dtype, conv1d.kernel_size[0]
    if cache is not None:  # it puts the earlier tokens in front
        x = cache.update_conv_state(x, layer_idx, state_idx=0, conv_kernel_size=taps)
    x = x.to(conv1d.weight.dtype)
    if seq_idx is not None:
        out = _convolve_documents(conv1d, x.mT, seq_idx).mT
    elif length == 1 and x.shape[-1] >= taps:
        out = (_wide(x[..., -taps:]) * conv1d.weight[:, 0]).sum(-1, keepdim=True)
        out = (out if conv1d.bias is None else out + conv1d.bias[:, None]).to(x.dtype)
    else:
        out = _convolve_row(conv1d, x.mT, length).mT
    if activation == "silu" and not out.requires_grad:
        functional.silu(out.mT, inplace=True)
    elif activation is not None:
        out = ACT2FN[activation](out.mT).mT
    return out.to(dtype)


def _convolve_row(conv1d: torch.nn.Conv1d, x: Tensor, length: int) -> Tensor:
    """The last outputs of (B, N, C), a layout for which only `conv2d` has a kernel."""
    held, padding = x.shape[1], conv1d.kernel_size[0] - 1
    if torch.is_grad_enabled():  # the kernel's own padding saves a copy, and slows its backward
        x, padding = functional.pad(x, (0, 0, padding, 0)), 0
    image, kernel = x.contiguous()[:, None].permute(0, 3, 1, 2), conv1d.weight[:, :, None]
    out = functional.conv2d(image, kernel, conv1d.bias, padding=(0, padding), groups=conv1d.groups)
    out = out.permute(0, 2, 3, 1).flatten(1, 2)
    return out if out.shape[1] == length else out[:, held - length : held]


def _convolve_documents(conv1d: torch.nn.Conv1d, x: Tensor, segments: Tensor) -> Tensor:
    """On (B, N, C). A token reads the earlier ones of its own document alone."""
    length, by_lag = x.shape[1], _wide(conv1d.weight[:, 0]).flip(-1).mT.contiguous()
    out = x * by_lag[0]
    for lag in range(1, min(len(by_lag), length)):
        is_same = segments[:, lag:] == segments[:, :-lag]
        out[:, lag:].addcmul_(torch.where(is_same[..., None], x[:, :-lag], 0), by_lag[lag])
    return (out if conv1d.bias is None else out + conv1d.bias).to(x.dtype)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet, or KDA where g has a number for each feature. Arrays are (B, N, H, ...)."""
    q, k, v, g, beta = map(_wide, (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = _unit(q), _unit(k)
    options = {"beta": beta.transpose(1, 2), "segments": seq_idx}
    out, last = _recur(q, k, v, g, initial_state, output_final_state, **options)
    return out.to(query.dtype), last


def mamba2_scan(
    mixer: Any,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    cache: Any,
    /,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Mamba-2's scan, with its skip connection. The cache holds the transpose of our state."""
    length, index = x.shape[1], mixer.layer_idx
    x = _wide(x).unflatten(-1, (mixer.num_heads, -1))
    k, q = (_wide(part).unflatten(-1, (mixer.n_groups, -1)) for part in (b, c))
    rate = -_wide(mixer.A_log).exp()
    step = functional.softplus(dt + mixer.dt_bias.to(dt.dtype))

    held = None if cache is None else cache.get_recurrent_state(index, state_idx=0)
    state = None if held is None else held.mT
    # Assisted decoding wants the state after each of the last tokens, so as to take them back.
    singly = 0 if cache is None else min(cache.get_recurrent_states_to_keep(index), length)
    together = 0 if state is not None and length == 1 else length - singly
    spans = [slice(together)] * (together > 0) + [slice(t, t + 1) for t in range(together, length)]
    outputs, states = [], []
    for span in spans:
        # Transformers limits the step in a scan, and not in a single token.
        size = step[:, span].clamp(*mixer.time_step_limit) if span.start is None else step[:, span]
        arrays = q[:, span], k[:, span], x[:, span] * size[..., None], rate * size
        out, state = _recur(*arrays, state, cache is not None, scale=1.0, segments=seq_idx)
        outputs.append(out)
        if state is not None:
            states.append(state.mT)
    if cache is not None:
        cache.update_recurrent_state(states, index)
    mixed = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    return torch.addcmul(mixed, x, mixer.D[:, None]).flatten(2)


def no_shortcut(*_: Any, **__: Any) -> None:
    """In place of mamba_ssm's kernel for a whole layer. On None the layer takes its usual steps."""


def _recur(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, first: Any, wants_last: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if first is not None and torch.is_grad_enabled():
        first = first.clone()  # the cache is about to overwrite it
    q, k, v, g = (x.transpose(1, 2) for x in (q, k, v, g))
    found = recurrent_attention(
        q, k, v, log_decay=g, initial_state=first, return_state=wants_last, **options
    )
    out, last = found if wants_last else (found, None)
    return out.transpose(1, 2), last


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 + _NORM_FLOOR)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
