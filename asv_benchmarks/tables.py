"""The tables of docs/performance.md: the benchmark behind each, and the text of its cells."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from asv_benchmarks.benchmarks import (
    batches,
    fused_models,
    layer_decoding,
    on_jax,
    on_mlx,
    peers,
    portable,
    rules,
    scaling,
    skipping,
    states,
    surroundings,
    targets,
    training,
)
from asv_benchmarks.benchmarks._measure import Comparison

Case = tuple[str, ...]
MIB = 2**20


def flagged(text: str, value: float, limit: float) -> str:
    return text if value <= limit else f"**{text}**"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def compared(comparison: Comparison, limit: float) -> str:
    ratio, seconds, _ = comparison
    return f"{flagged(f'{ratio:.2f}', ratio, limit)} ({duration(seconds)})"


def ratio_cell(benchmark: Any, case: Case) -> str:
    return compared(benchmark.compare(), benchmark.limit)


def speed_cell(benchmark: targets.Speed, case: Case) -> str:
    return compared(benchmark.compare(), targets.TARGETS[case[0]].limit)


def speed_row(case: Case) -> list[str]:
    target = targets.TARGETS[case[0]]
    return [f"{target.title}, {target.shape}", target.against, f"≤ {target.limit}"]


def target_row(listed: dict[str, rules.Target]) -> Callable[[Case], list[str]]:
    return lambda case: [*listed[case[0]][:2], f"≤ {listed[case[0]].limit}"]


def local_row(case: Case) -> list[str]:
    title, causal, limit = skipping.TARGETS[case[0]]
    return [title, "causal" if causal else "whole", f"≤ {limit}"]


def block_mask_cell(benchmark: skipping.AgainstBlockMasks, case: Case) -> str:
    return f"{ratio_cell(benchmark, case)}; its mask takes {duration(benchmark.mask_seconds)}"


def new_rule_cell(benchmark: rules.NewRule, case: Case) -> str:
    seconds, growth = benchmark.track_first_gradient(), benchmark.track_memory_ratio()
    first = flagged(duration(seconds), seconds, 1)
    return f"first gradient after {first}; {growth:.1f} times the memory at 4 times the length"


def seconds_cell(benchmark: Any, case: Case) -> str:
    seconds = benchmark.track_seconds(*case)
    return flagged(duration(seconds), seconds, benchmark.limit)


def scaling_cell(benchmark: scaling.TenTimesLonger, case: Case) -> str:
    ratios = benchmark.track_memory_ratio(), benchmark.track_ratio()
    return "memory {}, time {}".format(*(flagged(f"{x:.1f}", x, benchmark.limit) for x in ratios))


def throughput_cell(benchmark: targets.Throughput, case: Case) -> str:
    return "{:.0f} (matmul {:.0f})".format(*benchmark.gflops())


def peak_cell(benchmark: peers.AgainstPeak, case: Case) -> str:
    ratio, _, peak_seconds = benchmark.compare()
    return f"{1 / ratio:.0%} of {benchmark.flops / peak_seconds / 1e9:.0f} GFLOP/s"


def memory_cell(benchmark: targets.LongSequenceMemory, case: Case) -> str:
    added = benchmark.track_added_peak(*case)
    return flagged(f"{added / MIB:.0f} MiB", added, benchmark.limit)


def peak_memory_cell(benchmark: fused_models.FusedMemory, case: Case) -> str:
    return f"{benchmark.track_added_peak(*case) / MIB:,.0f} MiB"


def cost_cell(benchmark: states.Costs, case: Case) -> str:
    cost = benchmark.track_cost(*case)
    text = f"{cost / MIB:.0f} MiB" if case[0] == "memory" else duration(cost)
    return flagged(text, cost, benchmark.limit)


class Table(NamedTuple):
    """The benchmark's first `row_axes` parameters make the rows, and the others the columns."""

    title: str
    benchmark: Any
    cell: Callable[[Any, Case], str]
    row_headings: Sequence[str] = ()
    row_axes: int = 0
    describe_row: Callable[[Case], Sequence[str]] = list

    @property
    def shares_a_process(self) -> bool:
        return self.cell in (ratio_cell, speed_cell, peak_cell, throughput_cell)

    def cases(self) -> Iterator[Case]:
        return itertools.product(*getattr(self.benchmark, "params", ()))


TABLES = {
    "speed": Table(
        "Time against torch's own operations",
        targets.Speed,
        speed_cell,
        ["Work", "Against", "Target"],
        1,
        speed_row,
    ),
    "rules": Table(
        f"Users' rules, causal, at {rules.SHAPE}",
        rules.UsersRules,
        ratio_cell,
        ["Rule", "Against", "Target"],
        1,
        target_row(rules.TARGETS),
    ),
    "flex": Table(
        "Soft-capping forward against compiled FlexAttention, "
        f"target ≤ {rules.AgainstFlexAttention.limit}",
        rules.AgainstFlexAttention,
        ratio_cell,
    ),
    "new-rule": Table("A rule that has just been defined", rules.NewRule, new_rule_cell),
    "states-onnx": Table(
        f"State rules' forward at {states.SHAPE} against ONNX Runtime, on one thread, "
        f"target ≤ {states.AgainstOnnxRuntime.limit}",
        states.AgainstOnnxRuntime,
        ratio_cell,
    ),
    "states-transformers": Table(
        "Gated DeltaNet against Transformers' chunked torch code, "
        f"target ≤ {states.AgainstTransformers.limit}",
        states.AgainstTransformers,
        ratio_cell,
    ),
    "states-own": Table(
        "State rules against each other",
        states.AgainstGatedDeltaNet,
        ratio_cell,
        ["Work", "Against", "Target"],
        1,
        target_row(states.TARGETS),
    ),
    "states-peak": Table(
        "Gated DeltaNet forward, as a share of one core's measured peak",
        states.AgainstPeak,
        peak_cell,
    ),
    "states-costs": Table(
        "From a definition to the first gradient, KDA's memory at length 16,384, and a token",
        states.Costs,
        cost_cell,
    ),
    "states-factors": Table(
        f"Causal AGF and linear attention at {states.SHAPE[:3]} against our causal softmax",
        states.CausalFactors,
        ratio_cell,
        ["Mechanism", "Width"],
        2,
    ),
    "local": Table(
        f"Local rules at {skipping.SHAPE} against our plain softmax",
        skipping.LocalRules,
        ratio_cell,
        ["Rule", "Form", "Target"],
        1,
        local_row,
    ),
    "local-scaling": Table(
        f"Local rules at ten times the length, target ≤ {skipping.TenTimesLonger.limit}",
        skipping.TenTimesLonger,
        ratio_cell,
        ["Rule"],
        1,
    ),
    "local-flex": Table(
        "Local rules forward against compiled FlexAttention with its block mask",
        skipping.AgainstBlockMasks,
        block_mask_cell,
        ["Rule"],
        1,
    ),
    "local-huber": Table(
        "RFA with a Huber weight against RFA with its far field, forward",
        skipping.AgainstFarField,
        ratio_cell,
    ),
    "batches": Table(
        f"Real batches at {batches.SHAPE}",
        batches.RealBatches,
        ratio_cell,
        ["Work", "Against", "Target"],
        1,
        target_row(batches.TARGETS),
    ),
    "peers": Table(
        f"Softmax forward at {peers.SHAPE} against other libraries, on one thread, "
        "target ≤ 0.9 in float32 and ≤ 1.0 in bfloat16",
        peers.AgainstPeers,
        ratio_cell,
        ["Dtype", "Form"],
        2,
    ),
    "peak": Table(
        f"Softmax forward at {peers.SHAPE}, as a share of one core's measured peak",
        peers.AgainstPeak,
        peak_cell,
    ),
    "threads": Table(
        f"Softmax forward at {peers.SHAPE} on two threads against one",
        peers.TwoThreads,
        ratio_cell,
        ["Dtype"],
        1,
    ),
    "bfloat16": Table(
        f"Causal SC-RFA at {surroundings.Bfloat16.shape} in bfloat16 against float32, "
        f"target ≤ {surroundings.Bfloat16.limit} with backward",
        surroundings.Bfloat16,
        ratio_cell,
    ),
    "token": Table(
        "One token after 4,096, with 8 heads sharing 2, against SDPA on the same cache, "
        "target ≤ 0.7 for softmax and ≤ 0.9 for RFA on one thread",
        surroundings.OneToken,
        ratio_cell,
        ["Mechanism"],
        1,
    ),
    "layer-token": Table(
        "One token through a layer of 8 heads of 64, on one thread, against its projections around "
        f"SDPA, target ≤ {layer_decoding.LayerToken.limit} for sc-rfa after 4,096",
        layer_decoding.LayerToken,
        ratio_cell,
        ["Attention", "Key heads"],
        2,
    ),
    "rope": Table(
        f"`rope` at {surroundings.Rope.shape} against multiplying by 1, "
        f"target ≤ {surroundings.Rope.limit}",
        surroundings.Rope,
        ratio_cell,
        ["Pairing"],
        1,
    ),
    "penalty": Table(
        f"`agf_orthogonality` at {surroundings.Orthogonality.shape} against `agf_attention`, "
        f"target ≤ {surroundings.Orthogonality.limit}",
        surroundings.Orthogonality,
        ratio_cell,
    ),
    "throughput": Table(
        f"GFLOP/s of the pairwise kernel at {targets.Throughput.shape}",
        targets.Throughput,
        throughput_cell,
        ["Mechanism"],
        1,
    ),
    "overhead": Table(
        f"A {targets.CallOverhead.shape} call against SDPA, target ≤ {targets.CallOverhead.limit}",
        targets.CallOverhead,
        ratio_cell,
        ["Mechanism"],
        1,
    ),
    "scaling": Table(
        "AGF on NumPy, {1} against {0}, target ≤ {2}".format(
            *scaling.TenTimesLonger.shapes, scaling.TenTimesLonger.limit
        ),
        scaling.TenTimesLonger,
        scaling_cell,
        ["`impl`", "Form"],
        2,
    ),
    "portable": Table(
        f"The portable path against the dense formula at {portable.AgainstDense.shape}, "
        f"target ≤ {portable.AgainstDense.limit}",
        portable.AgainstDense,
        ratio_cell,
        ["Mechanism", "Form"],
        2,
    ),
    "memory": Table(
        f"Peak memory added by causal SC-RFA at {targets.LongSequenceMemory.shape}, forward plus "
        f"backward, target ≤ {targets.LongSequenceMemory.limit // MIB} MiB",
        targets.LongSequenceMemory,
        memory_cell,
    ),
    "mlx": Table(
        "MLX on a CPU against the same call on NumPy arrays, at {short} and {long}, ".format(
            **on_mlx.SHAPES
        )
        + f"target ≤ {on_mlx.AgainstNumPy.limit}",
        on_mlx.AgainstNumPy,
        ratio_cell,
        ["Work"],
        1,
    ),
    "mlx-token": Table(
        f"A decoded token in MLX against NumPy, target ≤ {on_mlx.TokenAgainstNumPy.limit}",
        on_mlx.TokenAgainstNumPy,
        ratio_cell,
    ),
    "jax-compiling": Table(
        "Compiling `jit(grad)` of a causal call in JAX, target ≤ 5 s",
        on_jax.Compiling,
        seconds_cell,
        ["Mechanism", "Length"],
        2,
    ),
    "jax-token": Table("A decoded token in JAX, target ≤ 10 ms", on_jax.Token, seconds_cell),
    "fused-time": Table(
        f"A fused Transformers model against the stock one, on {fused_models.LENGTH:,} tokens",
        fused_models.FusedTime,
        ratio_cell,
        ["Family", "Target"],
        1,
        lambda case: [case[0], f"≤ {fused_models.LIMITS[case[0]]}"],
    ),
    "fused-memory": Table(
        "Peak memory added by a call of those models",
        fused_models.FusedMemory,
        peak_memory_cell,
        ["Family"],
        1,
    ),
    "steps": Table(
        "A training step of the default text model, against one with softmax",
        training.AgainstSoftmax,
        ratio_cell,
        ["Attention"],
        1,
    ),
    "training": Table(
        f"A training step with sc-rfa against rope, target ≤ {training.SCRFAAgainstRoPE.limit}",
        training.SCRFAAgainstRoPE,
        ratio_cell,
    ),
}
