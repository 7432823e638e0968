#!/bin/bash
# The commands behind docs/experiments.md: run.sh STAGE..., from a folder that holds data/.
# Results go to runs/. A repeated command skips its finished runs. The data is:
#   data/wikitext-2/{valid,test}.txt
#   data/uea/NAME/NAME_{TRAIN,TEST}.ts, for JapaneseVowels, Handwriting and BasicMotions
#   data/mnist/mnist_20k.npz: x_train and y_train of the first 20,000 images, x_test and y_test
set -euo pipefail
here=$(dirname "$0")
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

arrayattn() { python -m arrayattn "$@"; }

compare() {
    arrayattn compare "$1" --quiet --device cpu --layers 2 --validation 0 \
        --optimiser adamw --schedule one-cycle --weight-decay 0.01 "${@:2}"
}

compare_text() {
    compare text --train data/wikitext-2/valid.txt --test data/wikitext-2/test.txt \
        --width 128 --heads 4 --length 128 --batch 12 --steps 600 --learning-rate 8e-3 \
        --eval-limit 131072 --swap-rate 0 "$@"
}

text() {
    compare_text --attention rope alibi rfa sc-rfa:damping=0.05 --seeds 0 1 --out runs/text
}

text_rope_rate() {
    compare_text --attention rope --learning-rate 4e-3 --seeds 0 1 --out runs/text-rope-rate
}

text_window() {
    compare_text --attention 'sc-rfa:window=(127,0)' --seeds 0 --eval-lengths 128 65536 \
        --eval-limit 65536 --out runs/text-window
}

text_variants() {
    compare_text --seeds 0 --out runs/text-variants \
        --attention sc-rfa:damping={0.01,0.1,5} sc-rfa:damping=0.05,own_group=false
}

text_swaps() {
    compare_text --seeds 0 --eval-lengths 128 --out runs/text-rpc \
        --attention softmax:symmetric=true/rope rpc:iterations=4/rope
    for run in runs/text/rope/seed0 runs/text-rpc/*/seed0; do
        arrayattn eval "$run" --eval-lengths 128 --swap-rate 0.05 >"$run-swaps.json"
    done
}

text_long() {
    for run in runs/text/{rope,alibi,rfa,sc-rfa_damping=0.05}/seed0 runs/text-variants/*=5/seed0; do
        arrayattn eval "$run" --eval-lengths 128 65536 --eval-limit 65536 >"$run-long.json"
    done
}

text_heads() {
    python "$here/heads.py" runs/text/sc-rfa_damping=0.05/seed0 data/wikitext-2/test.txt
}

filter() {
    python "$here/linear_system.py" data/system
    for case in {regular,irregular}-{clean,outliers}; do
        compare forecast --train "data/system/$case-train.csv" --test "data/system/$case-test.csv" \
            --width 32 --heads 4 --length 64 --batch 16 --steps 400 --learning-rate 5e-3 \
            --loss huber --attention softmax rope sc-rfa rfa:learn_omega=true,learn_mu=true \
            --seeds 0 1 --out "runs/filter/$case"
    done
    python "$here/linear_system.py" data/system runs/filter
}

compare_uea() {
    compare series --train "data/uea/$1/$1_TRAIN.ts" --test "data/uea/$1/$1_TEST.ts" \
        --width 32 --heads 2 --dropout 0.1 --batch 16 --epochs 60 --learning-rate 3e-3 \
        --attention softmax linear agf:order=4,penalty=0.01 --seeds 0 1 2 --out "runs/uea/$1"
}

uea() {
    for name in JapaneseVowels Handwriting BasicMotions; do compare_uea "$name"; done
}

listops() {
    python "$here/listops.py" data/listops
    compare series --train data/listops/train.tsv --test data/listops/test.tsv \
        --width 32 --heads 2 --dropout 0 --batch 32 --epochs 1 --learning-rate 3e-3 \
        --attention softmax linear agf:order=4,penalty=0.01 --seeds 0 1 --out runs/listops
}

accuracies() {
    python "$here/accuracies.py" runs/accuracies.png runs/uea/* runs/listops
}

listops_step() {
    python "$here/listops_step.py"
}

images() {
    compare images --train data/mnist/mnist_20k.npz \
        --patch 4 --width 48 --heads 3 --expansion 2 --batch 32 --epochs 2 --learning-rate 3e-3 \
        --gaussian-noise 0.2 --impulse-noise 0.1 --epsilon 0.05 --pgd-steps 10 --attack-limit 1000 \
        --attention softmax:symmetric=true rpc:iterations=4/softmax \
        rpc:iterations=4,rule=admm/softmax scaled:symmetric=true scaled:symmetric=true,length=49 \
        softmax scaled --seeds 0 1 --out runs/images
}

recall() {
    arrayattn compare recall --quiet --device cpu --plugin "$here/recurrences.py" \
        --attention delta softmax additive --steps 2000 --learning-rates 0.01 0.02 0.04 \
        --seeds 0 1 2 --figures pdf svg --out runs/recall
}

for stage in "$@"; do "$stage"; done
