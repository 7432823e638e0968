"""How far does a short fine-tuning take distilgpt2, once its attention is SC-RFA?

Three models get the same steps on the same batches: the stock one, a plain conversion, and a blend.
The blend is annealed over the first half of the steps, and then drops its old attention. The text
is Python's own documentation, unless you give two files. It takes a few minutes on two cores, and
the first run downloads the model, about 350 MB.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from arrayattn import huggingface
from arrayattn.layers.torch import parameter_groups

ARMS = ("stock", "plain", "blend")


def training_and_held_out(tokenizer, files, held_out):
    def tokens(text):
        return tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]

    if files:
        training, other = (tokens(Path(file).read_text("utf-8")) for file in files)
        return training, other[:held_out]
    # Topics repeat each other's paragraphs, which would put held-out text in the training set.
    paragraphs = [" ".join(x.split()) for topic in topics.values() for x in topic.split("\n\n")]
    whole = tokens("\n".join(dict.fromkeys(paragraphs)))
    return whole[:-held_out], whole[-held_out:]


def loss(model, rows, bfloat16):
    with torch.autocast("cpu", enabled=bfloat16):
        return model(rows, labels=rows).loss


@torch.no_grad()
def loss_on(model, tokens, length, bfloat16):
    batches = tokens.view(4, -1, length)
    return torch.stack([loss(model.eval(), rows, bfloat16) for rows in batches]).mean().item()


def fine_tune(model, tokens, steps, length, blends, bfloat16, seed, batch=2, rate=3e-4):
    torch.manual_seed(seed)
    starts = torch.randint(len(tokens) - length, (steps, batch, 1))
    model.train().get_input_embeddings().requires_grad_(False)  # half of distilgpt2's weights
    # RFA's noise and decay get the paper's own group.
    optimiser = torch.optim.AdamW(parameter_groups(model, rate), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    half = max(steps // 2, 1)
    for step, start in enumerate(starts, 1):
        loss(model, tokens[start + torch.arange(length)], bfloat16).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if blends and step <= half:
            huggingface.anneal(model, step / half)
        if blends and step == half:
            huggingface.unblend(model)


def main(
    name="distilbert/distilgpt2",
    steps=40,
    length=128,
    long=1024,
    files=None,
    arms=ARMS,
    bfloat16=False,
    seed=0,
):
    training, held_out = training_and_held_out(AutoTokenizer.from_pretrained(name), files, 4 * long)
    losses = {}
    for arm in arms:
        model = AutoModelForCausalLM.from_pretrained(name)
        if arm != "stock":
            huggingface.convert(model, "sc-rfa", blend=arm == "blend")
        before = loss_on(model, held_out, length, bfloat16)
        fine_tune(model, training, steps, length, arm == "blend", bfloat16, seed)
        after, further = (loss_on(model, held_out, size, bfloat16) for size in (length, long))
        print(
            f"{arm}: {before:.2f} nats a held-out token at first, and {after:.2f} after "
            f"{steps} steps at length {length}; {further:.2f} at length {long}"
        )
        losses[arm] = before, after, further
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs=2, metavar=("TRAINING", "HELD_OUT"))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--bfloat16", action="store_true", help="autocast, if the CPU has BF16")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
