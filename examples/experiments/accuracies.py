"""One plot of several comparisons' test accuracies, with a dot for each seed.

python accuracies.py PICTURE FOLDER...
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    picture, *folders = map(Path, sys.argv[1:])
    figure = Figure(figsize=(2.5 * len(folders), 2), layout="constrained")
    panels = figure.subplots(1, len(folders), sharey=True, squeeze=False)[0]
    for folder, axes in zip(folders, panels, strict=True):
        for path in sorted(folder.glob("*/*/metrics.json")):
            metrics = json.loads(path.read_text())
            name = metrics["attention"].partition(":")[0]
            axes.plot(100 * metrics["test_accuracy"], name, "C0o", alpha=0.5)
        axes.set(title=folder.name, xlabel="test accuracy, %")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    figure.savefig(picture, dpi=90)
