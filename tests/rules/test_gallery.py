"""Each rule of the gallery against its formula, written out as dense torch code."""

import math

import pytest
import torch

import arrayattn as aa
from examples import gallery
from tests import references
from tests.compare import assert_close

HEADS, SIDE, WIDTH = 4, 7, 8
LAG = references.lags(SIDE**2, SIDE**2)


def attend(logits, v, allowed=LAG >= 0):
    return logits.masked_fill(~allowed, -math.inf).softmax(-1) @ v


def score(q, k):
    return q @ k.mT / math.sqrt(WIDTH)


def neighbourhood(q, k, v, side, radius):
    grid = torch.cartesian_prod(torch.arange(side), torch.arange(side)).double()
    return attend(score(q, k), v, torch.cdist(grid, grid, p=math.inf) <= radius)


def video(q, k, v, rows, columns, reach, radius):
    grid = torch.cartesian_prod(*map(torch.arange, (SIDE**2, rows, columns)))[: SIDE**2]
    near = (grid[:, None] - grid).abs() <= torch.tensor([reach, radius, radius])
    assert all(0 < x < 1 for x in near.double().mean((0, 1)))  # each axis hides some pairs
    return attend(score(q, k), v, near.all(-1))


def streaming(q, k, v, first, recent):
    allowed = torch.ones(SIDE**2, SIDE**2).triu(1 - recent)
    allowed[:, :first] = 1
    return attend(score(q, k), v, allowed.tril().bool())


def prefix_lm(q, k, v, prefixes):
    allowed = torch.ones(2, 1, SIDE**2, SIDE**2).tril()
    for item, prefix in enumerate(prefixes):
        allowed[item, :, :prefix, :prefix] = 1
    return attend(score(q, k), v, allowed.bool())


def filtered(misfit, q, k, v, omega, mu, sigma2, eta2, gamma2, nu, tau):
    mu, sigma2, gamma2, nu, tau = map(references.per_head, (mu, sigma2, gamma2, nu, tau))
    angle, gap = torch.arange(SIDE**2)[:, None] * omega[:, None, :], LAG.abs()
    q, k, v = (references.turn(x, -angle) for x in (q, k, v))
    decay = (-mu * gap).exp()
    variance = -sigma2 * (-2 * mu * gap).expm1() / (2 * mu) + eta2 * decay**2 + gamma2
    z = (q[..., None, :] - decay[..., None] * k[..., None, :, :]).square().sum(-1) / (nu * variance)
    shares = attend(-tau * (variance.log() + misfit(z, nu)), torch.eye(SIDE**2).double())
    return references.turn(shares * decay @ v, angle)


def huber(q, k, v, mu, sigma2, eta2, gamma2, nu, tau, delta, omega):
    def misfit(z, _):
        assert 0.1 < (z < delta**2).double().mean() < 0.9  # so that both branches are tested
        return 2 * torch.nn.functional.huber_loss(z.sqrt(), 0 * z, "none", delta)

    return filtered(misfit, q, k, v, omega, mu, sigma2, eta2[:, None, None], gamma2, nu, tau)


def student(z, nu):
    return (nu + WIDTH / 2) / (WIDTH / 2) * z.log1p()


DENSE = {
    "soft_capped": lambda q, k, v, cap: attend(cap * (score(q, k) / cap).tanh(), v),
    "t5_attention": lambda q, k, v, table: attend(score(q, k) + table[:, 128 + LAG], v),
    "forgetting_attention": lambda q, k, v, gates: attend(
        score(q, k) + (gates[..., None] * (LAG > 0)).cumsum(1), v
    ),
    "sigmoid_attention": lambda q, k, v, shift: (score(q, k) + shift).sigmoid().tril() @ v,
    "rbf_attention": lambda q, k, v, r: (-(torch.cdist(q, k) ** 2) / (2 * r * r)).softmax(-1) @ v,
    "neighbourhood_attention": neighbourhood,
    "video_neighbourhood_attention": video,
    "streaming_attention": streaming,
    "prefix_lm_attention": prefix_lm,
    "huber_rfa": huber,
    "noisy_token_rfa": lambda q, k, v, *noise, omega: filtered(student, q, k, v, omega, *noise),
}


@pytest.mark.parametrize("impl", ["portable", "fused"])
@pytest.mark.parametrize("call", gallery.example_calls(HEADS, SIDE, WIDTH), ids=DENSE)
def test_output_and_gradients(call, impl):
    def learned(x):  # the offset keeps the dense formula clear of μ = 0
        if not hasattr(x, "__len__"):
            return x
        return torch.tensor(x + 1e-3, requires_grad=True) if x.dtype == float else torch.tensor(x)

    rule, operands, options = call
    torch.manual_seed(0)
    inputs = [torch.randn(2, HEADS, SIDE**2, WIDTH).double().requires_grad_() for _ in range(3)]
    inputs += map(learned, operands)
    turning = {"omega": learned(options["omega"])} if "omega" in options else {}
    outs = rule(*inputs, **options | turning, impl=impl), DENSE[rule.__name__](*inputs, **turning)
    leaves = [x for x in (*inputs, *turning.values()) if getattr(x, "requires_grad", False)]
    found, expected = ([x, *torch.autograd.grad(x.sin().sum(), leaves)] for x in outs)
    # What a query adds to all its logits has a gradient of zero, hence the floor.
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours.detach(), right.detach(), 1e-9, floor=1e-3)


def test_t5s_buckets_are_those_of_transformers():
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention
    expected = t5._relative_position_bucket(-torch.arange(-128, 129), bidirectional=False)
    assert gallery.t5_buckets().tolist() == expected.tolist()


def test_one_noise_level_for_all_tokens_is_rfa_itself():
    x, dynamics = torch.randn(2, 9, 4).double().numpy(), aa.rfa_dynamics(2, 4)
    omega, mu, sigma2, eta2, *rest = dynamics
    found = gallery.noisy_token_rfa(x, x, x, mu, sigma2, eta2[:, None], *rest, omega=omega)
    assert_close(found, aa.rfa_attention(x, x, x, dynamics, rotate_values=False), 1e-12)
