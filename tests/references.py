"""Each mechanism as its dense formula, in torch float64. Nothing here comes from the library.

The functions take the same arguments as the public calls, with at least three axes and without
`impl`. They check nothing. Autograd through them gives the reference gradients.
"""

import math

import torch


def per_query_head(x, heads):
    return x.repeat_interleave(heads // x.shape[-3], dim=-3)


def per_head(parameter):
    """A scalar or one value a head, shaped to broadcast against (..., H, Nq, Nk)."""
    return torch.as_tensor(parameter, dtype=torch.float64).reshape(-1, 1, 1)


def zero_padding(x, key_mask):
    return x if key_mask is None else torch.where(key_mask[..., None, :, None], x, 0.0)


def lags(queries, keys):
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def allowed_pairs(queries, keys, causal=False, key_mask=None, mask=None, window=None):
    lag = lags(queries, keys)
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    if causal:
        allowed = allowed & (lag >= 0)
    if window is not None:
        allowed = allowed & (lag <= window[0]) & (-lag <= window[1])
    if key_mask is not None:
        allowed = allowed & key_mask[..., None, None, :]
    if mask is not None:
        allowed = allowed & mask
    return allowed


def masked_softmax(logits, allowed, dim=-1):
    any_allowed = allowed.any(dim, keepdim=True)
    logits = torch.where(any_allowed, torch.where(allowed, logits, -math.inf), 0.0)
    return torch.where(allowed, torch.softmax(logits, dim), 0.0)


def softmax_attention(q, k, v, *, scale=None, bias=None, alibi=None, **masks):
    heads, queries, width = q.shape[-3:]
    k, v = (per_query_head(zero_padding(x, masks.get("key_mask")), heads) for x in (k, v))
    logits = (width**-0.5 if scale is None else scale) * q @ k.mT
    if bias is not None:
        logits = logits + bias
    if alibi is not None:
        logits = logits - per_head(alibi) * lags(queries, k.shape[-2]).abs()
    return masked_softmax(logits, allowed_pairs(queries, k.shape[-2], **masks)) @ v


def turn(x, angle):
    """Adjacent features as complex numbers, times exp(i·angle)."""
    z = torch.complex(x[..., 0::2], x[..., 1::2]) * torch.exp(1j * angle)
    return torch.view_as_real(z).flatten(-2)


def rope(x, *, positions=None, base=10000.0, pairing="halves"):
    length, width = x.shape[-2:]
    positions = torch.arange(length) if positions is None else positions
    pair = torch.arange(width // 2, dtype=torch.float64)
    angle = positions.double()[..., None, :, None] * base ** (-2 * pair / width)
    if pairing == "adjacent":
        return turn(x, angle)
    z = torch.complex(x[..., : width // 2], x[..., width // 2 :]) * torch.exp(1j * angle)
    return torch.cat([z.real, z.imag], dim=-1)


def linear_attention(q, k, v, *, causal=False, key_mask=None):
    def features(x):
        # elu(x) + 1, without the sum that would round exp(−40) to zero.
        return torch.where(x > 0, x + 1, x.clamp(max=0).exp())

    k, v = (per_query_head(zero_padding(x, key_mask), q.shape[-3]) for x in (k, v))
    allowed = allowed_pairs(q.shape[-2], k.shape[-2], causal, key_mask)
    weights = torch.where(allowed, features(q) @ features(k).mT, 0.0)
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total == 0, 1.0, total) @ v


def rpc_attention(k, v, *, iterations=4, lam=4.0, rule="released", scale=None, **masks):
    heads, length = k.shape[-3:-1]
    k, v = (zero_padding(x, masks.get("key_mask")) for x in (k, v))
    counted = allowed_pairs(length, length, **masks).double()
    m = counted @ k.abs().mean(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)
    threshold = lam * heads / (4 * torch.where(m == 0, 1.0, m))
    if rule == "admm":
        threshold = 4 * lam * m
    low = z = torch.zeros_like(k)
    for _ in range(iterations):
        x = k - low + z
        sparse = torch.where(m == 0, 0.0, x.sign() * torch.relu(x.abs() - threshold))
        cleaned = k - sparse - z
        low = softmax_attention(cleaned, cleaned, v, scale=scale, **masks)
        z = z + k - low - sparse
    return low


def scaled_attention(q, k, v, s, *, scale=None, **masks):
    heads, _, width = q.shape[-3:]
    k, v = (per_query_head(zero_padding(x, masks.get("key_mask")), heads) for x in (k, v))
    allowed = allowed_pairs(k.shape[-2], k.shape[-2], **masks)
    if torch.as_tensor(s).ndim >= 2:
        matrix = torch.where(allowed, s, 0.0)
    else:
        logits = (width**-0.5 if scale is None else scale) * k @ k.mT
        matrix = per_head(s) * masked_softmax(logits, allowed)
    return softmax_attention(q, k, v - matrix @ v, scale=scale, **masks)


def polynomials(x, order, basis):
    """T_0(x) to T_order(x). Jacobi's come from their explicit sum, not from a recurrence."""
    if basis == "monomial":
        return [x**n for n in range(order + 1)]
    if isinstance(basis, str):
        basis = {"legendre": (0.0, 0.0), "chebyshev": (-0.5, -0.5)}[basis]
    alpha, beta = basis

    def choose(top, count):
        return math.prod(top - i for i in range(count)) / math.factorial(count)

    def term(n, m):
        weight = choose(n + alpha, n - m) * choose(n + beta, m)
        return weight * ((x - 1) / 2) ** m * ((x + 1) / 2) ** (n - m)

    return [sum(term(n, m) for m in range(n + 1)) for n in range(order + 1)]


def agf_attention(u, s, k, v, theta, *, basis="legendre", causal=False, key_mask=None):
    k, v = (per_query_head(zero_padding(x, key_mask), u.shape[-3]) for x in (k, v))
    terms = polynomials(torch.sigmoid(s), theta.shape[-1] - 1, basis)
    left = torch.softmax(u, -1) * sum(per_head(theta[..., n]) * t for n, t in enumerate(terms))
    allowed = allowed_pairs(u.shape[-2] if causal else 1, k.shape[-2], causal, key_mask)
    # Axes (query, key, feature): each causal query has an R of its own.
    right = masked_softmax(k[..., None, :, :], allowed[..., None], dim=-2)
    return (left[..., None, :] * right).sum(-1) @ v


def agf_orthogonality(u, k, *, key_mask=None):
    allowed = allowed_pairs(1, k.shape[-2], key_mask=key_mask).mT
    left = zero_padding(torch.softmax(zero_padding(u, key_mask), -1), key_mask)
    right = masked_softmax(zero_padding(k, key_mask), allowed, dim=-2)
    identity = torch.eye(u.shape[-1], dtype=torch.float64)
    return sum((x.mT @ x - identity).abs().mean((-3, -2, -1)) for x in (left, right))


def relative_times(queries, keys, times, query_times, key_mask):
    """Query and key times from the first unmasked key's, which is where a padded token stands."""
    if times is None:
        times, origin = torch.arange(keys), 0
    else:
        live = torch.ones(keys, dtype=torch.bool) if key_mask is None else key_mask
        times, live = torch.broadcast_tensors(times, live)
        origin = torch.where(live & (live.cumsum(-1) == 1), times, 0).sum(-1, keepdim=True)
        times = torch.where(live, times, origin)
    if query_times is None:
        query_times = times[..., keys - queries :]
    return ((t - origin).double()[..., None, :, None] for t in (query_times, times))


def phi(x):
    """(1 − exp(−x))/x, with a derivative that stays right near zero."""
    small = x < 0.01
    near, far = torch.where(small, x, 0.0), torch.where(small, 1.0, x)
    series = sum((-near) ** n / math.factorial(n + 1) for n in range(8))
    return torch.where(small, series, -torch.expm1(-far) / far)


def rfa_attention(
    q, k, v, dynamics, *, times=None, query_times=None, weight="student", rotate_values=True,
    **masks,
):  # fmt: skip
    heads, queries, width = q.shape[-3:]
    keys, d, key_mask = k.shape[-2], width // 2, masks.get("key_mask")
    k, v = (per_query_head(zero_padding(x, key_mask), heads) for x in (k, v))
    omega = dynamics[0][:, None, :]
    mu, sigma2, eta2, gamma2, nu, tau = map(per_head, dynamics[1:])
    t_q, t_k = relative_times(queries, keys, times, query_times, key_mask)

    q, k = turn(q, -omega * t_q), turn(k, -omega * t_k)
    gap = (t_q - t_k.mT).abs()
    decay = torch.exp(-mu * gap)
    variance = sigma2 * gap * phi(2 * mu * gap) + eta2 * decay**2 + gamma2
    q_norm, k_norm = (q**2).sum(-1)[..., :, None], (k**2).sum(-1)[..., None, :]
    residual = (q_norm + decay**2 * k_norm - 2 * decay * (q @ k.mT)).clamp(min=0)
    surprise = residual / (nu * variance)
    if weight == "student":
        surprise = (nu + d) / d * torch.log1p(surprise)
    logits = tau * (-torch.log(variance) - surprise)
    weights = masked_softmax(logits, allowed_pairs(queries, keys, **masks)) * decay
    if rotate_values:
        return turn(weights @ turn(v, -omega * t_k), omega * t_q)
    return weights @ v
