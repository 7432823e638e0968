"""Are a trained model's values the ones that the kernel PCA view of attention predicts?

Every head of distilgpt2 is measured on the start of Python's own documentation. Values with their
tokens shuffled show what chance gives. The first run downloads the model, about 350 MB.
"""

from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from arrayattn import analysis, huggingface
from arrayattn.analysis import plots


def similarities(predicted, values):
    return torch.stack(
        [analysis.matched_cosine(predicted, values), analysis.linear_cka(predicted, values)]
    )


def main(name="distilbert/distilgpt2", length=256, picture="gpt2_kernel_pca.png"):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=huggingface.register())
    text = " ".join(topics["execmodel"].split())
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
    with torch.no_grad(), huggingface.capture(model) as calls:
        model(**inputs)

    # All layers' heads side by side. float64 keeps more of the spectrum above rounding.
    k = torch.cat([call.k[0] for call in calls]).double()
    v = torch.cat([call.v[0] for call in calls]).double()
    pca = analysis.kernel_pca(k, scale=calls[0].options["scale"])
    scores = {
        "learned": similarities(pca.relative_values, v),
        "shuffled": similarities(pca.relative_values, v[:, torch.randperm(v.shape[1])]),
    }
    # A component that is lost in rounding scores zero, which pulls its head's cosine down.
    components = pca.eigenvectors.shape[-1]
    whole = int((pca.eigenvalues[:, components - 1] > 0).sum())
    print(f"{len(k)} heads, {whole} with {components} components above rounding")
    print(f"on {k.shape[1]} tokens: the mean over heads, then the largest")
    for kind, (cosine, cka) in scores.items():
        print(
            f"{kind:>8} values: matched cosine {cosine.mean():.3f}, {cosine.max():.3f};"
            f" linear CKA {cka.mean():.3f}, {cka.max():.3f}"
        )

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
    first_heads = analysis.kernel_pca(k[:: calls[0].k.shape[1]], scale=calls[0].options["scale"])
    plots.spectrum(first_heads, labels=[f"layer {n}" for n in range(len(calls))], ax=left)
    left.legend(title="first head of", loc="upper left", bbox_to_anchor=(1, 1))
    for cosine, cka in scores.values():
        plots.value_similarity(cosine, cka, ax=right)
    right.legend([f"{kind} values" for kind in scores])
    figure.savefig(picture, dpi=80)
    plt.close(figure)
    print(f"saved {picture}")
    return scores


if __name__ == "__main__":
    main()
