"""One long causal sequence, split over two processes, with `return_lse` and `merge_attention`.

Each process holds half of the tokens. It attends to its own keys and to the other's in separate
calls, and merges the results. Gradients flow back through the exchange.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather

import arrayattn as aa

PROCESSES, HEADS, LENGTH, WIDTH = 2, 4, 4096, 32


def split_attention(q, k, v):
    """This process's rows of the attention over everyone's keys."""
    own, size = dist.get_rank(), q.shape[-2]
    parts = [
        aa.softmax_attention(
            q, *keys, causal=True, query_start=(own - rank) * size, return_lse=True
        )
        for rank, keys in enumerate(all_gather(torch.stack([k, v])))
    ]
    return aa.merge_attention(*zip(*parts, strict=True))[0]


def work(rank, meeting_place):
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    store = dist.FileStore(meeting_place, PROCESSES)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=PROCESSES)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    whole = torch.randn(3, HEADS, LENGTH, WIDTH, requires_grad=True)
    own = whole.detach().chunk(PROCESSES, dim=2)[rank].clone().requires_grad_()
    out = split_attention(*own)
    out.square().sum().backward()

    # Only this check needs the whole sequence in one place.
    expected = aa.softmax_attention(*whole, causal=True)
    expected.square().sum().backward()
    for name, found, right in [("output", out, expected), ("gradients", own.grad, whole.grad)]:
        right = right.chunk(PROCESSES, dim=-2)[rank]
        error = float(((found - right).norm() / right.norm()).detach())
        print(f"process {rank}: {name} within {error:.1e} of one call's")
        assert error < 2e-5
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (os.path.join(folder, "store"),), nprocs=PROCESSES)
