"""How do I put one of these layers in my own torch model, and see what it learned?

The attention is one line of the model. The task is to repeat the token from three steps back.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

from arrayattn import analysis
from arrayattn.analysis import plots
from arrayattn.layers.torch import SCRFAAttention

SYMBOLS, WIDTH, DELAY = 16, 64, 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        # In place of nn.MultiheadAttention(WIDTH, 4, batch_first=True) and a position embedding.
        self.attention = SCRFAAttention(WIDTH, 4, causal=True)
        self.read = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.read(x + self.attention(x))


def main(steps=300, length=32, picture="swap_torch_layer.png"):
    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        tokens = torch.randint(SYMBOLS, (16, length))
        loss = nn.functional.cross_entropy(model(tokens)[:, DELAY:].mT, tokens[:, :-DELAY])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    with torch.no_grad():
        tokens = torch.randint(SYMBOLS, (64, length))
        accuracy = (model(tokens).argmax(-1)[:, DELAY:] == tokens[:, :-DELAY]).float().mean().item()
        _, args, options = model.attention.bind(model.embed(tokens))
        heads = analysis.rfa_heads(*args, **options)
        profile = analysis.lag_profile(model.attention.dynamics(), torch.arange(float(length)))
    print(f"accuracy on new sequences: {accuracy:.3f} (chance {1 / SYMBOLS:.3f})")
    for name, values in heads._asdict().items():
        print(f"{name:<14}", *(f"{value:9.3g}" for value in values))

    figure, axes = plt.subplots(1, 4, figsize=(11, 2.8), layout="constrained")
    plots.lag_profile(profile, "decay", ax=axes[0])
    plots.lag_profile(profile, "precision", ax=axes[1])
    plots.heads(heads, "half_life", ax=axes[2])
    plots.heads(heads, "mean_lag", ax=axes[3])
    figure.savefig(picture, dpi=80)
    plt.close(figure)
    print(f"saved {picture}")
    return accuracy


if __name__ == "__main__":
    main()
