#!/bin/bash
# The papers' experiments at full size: papers.sh STAGE..., from a folder that holds data/.
# They need a GPU, and have not been run at this size.
set -euo pipefail

wikitext() {
    arrayattn compare text --preset paper --train data/wikitext-103/train.txt \
        --test data/wikitext-103/test.txt --attention rope alibi rfa sc-rfa sc-rfa:damping=5
}

# Set NAME to a data set of the UEA archive.
uea() {
    arrayattn compare series --preset paper --train "data/uea/$NAME/${NAME}_TRAIN.ts" \
        --test "data/uea/$NAME/${NAME}_TEST.ts" --attention softmax linear agf
}

# Long Range Arena's files, with our default model and not the AGF paper's.
# `listops.py data/long --lengths 500 2000` generates expressions of the same length.
# Its text task runs from a table with --characters, and its image tasks as series of pixels in .npz.
listops() {
    arrayattn compare series --train data/lra/basic_train.tsv --test data/lra/basic_test.tsv \
        --batch 32 --epochs 20 --attention softmax linear agf
}

# A table may take 2 GiB, so cut a larger file into parts first, as `split -C 1G` does.
retrieval() {
    arrayattn compare series --train data/lra/pairs_train_*.tsv --test data/lra/pairs_test.tsv \
        --characters --max-tokens 4000 --batch 32 --epochs 20 --attention softmax linear agf
}

# The RPC paper's symmetric ViT-Tiny, in a clone of huggingface/pytorch-image-models. The flags are
# DeiT's recipe for four GPUs, so check them against the paper's appendix before comparing results.
# The baseline is "softmax:symmetric=true", and RPC in every layer is "rpc:iterations=2".
imagenet() {
    cat >train_rpc.py <<'END'
import timm
import train
from arrayattn.layers.torch import convert

@timm.models.register_model
def rpc_symvit_tiny(pretrained=False, **options):
    model = timm.create_model("deit_tiny_patch16_224", pretrained, **options)
    return convert(model, "rpc:iterations=6/softmax:symmetric=true")

if __name__ == "__main__":
    train.main()
END
    torchrun --nproc-per-node 4 train_rpc.py --data-dir data/imagenet --model rpc_symvit_tiny \
        --epochs 300 --batch-size 256 --amp --opt adamw --lr 1e-3 --weight-decay 0.05 \
        --sched cosine --warmup-epochs 5 --warmup-lr 1e-6 --min-lr 1e-5 --drop-path 0.1 \
        --aa rand-m9-mstd0.5-inc1 --aug-repeats 3 --mixup 0.8 --cutmix 1.0 --reprob 0.25 \
        --smoothing 0.1 --train-interpolation bicubic
}

for stage in "$@"; do "$stage"; done
