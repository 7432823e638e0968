"""How do I train with the MLX layers under mx.compile, and decode from the result?

A one-block byte model learns a short text by heart, then continues it one byte at a time.
"""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import arrayattn as aa
from arrayattn.layers.mlx import LAYERS

TEXT = b"a filter weighs each sample by how well it fits what came before. "


class Model(nn.Module):
    def __init__(self, mechanism, width):
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.norm = nn.RMSNorm(width)
        self.attention = LAYERS[mechanism](width, 2, causal=True)
        self.read = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 128))

    def __call__(self, tokens, state=None):
        x = self.norm(self.embed(tokens))
        return self.read(x + self.attention(x, state=state))


def train(model, text, steps):
    def loss(tokens):
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    optimizer = optimizers.Adam(learning_rate=1e-2)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(tokens):
        value, gradients = nn.value_and_grad(model, loss)(tokens)
        optimizer.update(model, gradients)
        return value

    for n in range(1, steps + 1):
        value = step(mx.array([list(text)]))
        mx.eval(state)
        if n % 25 == 0:
            print(f"step {n}: loss {value.item():.3f}")


def continue_text(model, prompt, count):
    state = aa.DecodeState()  # one for each attention layer
    text, new = bytearray(prompt), list(prompt)
    for _ in range(count):
        new = [model(mx.array([new]), state)[0, -1].argmax().item()]
        text.extend(new)
    return bytes(text)


def main(mechanism="sc-rfa", text=TEXT, steps=100, width=32):
    mx.random.seed(0)
    model = Model(mechanism, width)
    train(model, text, steps)
    decoded = continue_text(model, text[:4], len(text) - 4)
    print(f"{text[:4].decode()!r} continues as {decoded.decode()!r}")
    return decoded


if __name__ == "__main__":
    main()
