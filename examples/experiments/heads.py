"""A Markdown table of the heads of a trained RFA or SC-RFA model of bytes.

In the SC-RFA of `run.sh text`, each layer's fastest head looks 2 to 4 bytes back and its noise
moves furthest, while the two slow heads stay near uniform attention.
"""

import argparse
from pathlib import Path

import torch

from arrayattn import analysis, training

WINDOWS = 32


@torch.no_grad()
def main(run: Path, text: Path) -> None:
    model = training.load(run)
    length, content = model.settings.length, text.read_bytes()
    starts = torch.linspace(0, len(content) - length, WINDOWS).long().tolist()
    windows = torch.tensor([list(content[start : start + length]) for start in starts])

    inputs = []
    for layer in model.network.attentions:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model.logits(windows)

    print("| Layer | Head | Half-life | σ² | η² | γ² | τ | Mean lag |")
    print("|---" * 8 + "|")
    for depth, (layer, x) in enumerate(zip(model.network.attentions, inputs, strict=True)):
        _, args, options = layer.bind(x)
        *fields, mean_lag = analysis.rfa_heads(*args, **options)
        for head, row in enumerate(torch.stack([*fields, layer.dynamics().tau, mean_lag], dim=1)):
            print(f"| {depth} | {head} |", *(f"{value:.3g} |" for value in row.tolist()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("text", type=Path, help="the text that the mean lag is measured on")
    main(**vars(parser.parse_args()))
