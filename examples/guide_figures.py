"""Draw the pictures of docs/guide.md. It needs the `images` extra."""

from pathlib import Path

import plotly.io

import attnres_lens as al
from attnres_lens.cli.launch import example_runs
from attnres_lens.cli.measuring import DEFAULT_TEXT

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    """Measure two pretrained models, and write the figures beside the guide."""
    plotly.io.defaults.mathjax = False  # or else it is fetched from the internet
    gpt2 = al.capture(al.load_model("distilbert/distilgpt2"), DEFAULT_TEXT)
    bert = al.capture(al.load_model("distilbert/distilbert-base-uncased"), DEFAULT_TEXT)
    block = next(run for name, run in al.open_runs(example_runs()).items() if "block" in name)
    figures = {
        "dilution": al.plot.dilution({"DistilGPT2": gpt2}),
        "three-schemes": al.plot.contribution(
            {"PostNorm (DistilBERT)": bert, "PreNorm (DistilGPT2)": gpt2, "Block AttnRes (example run)": block}
        ),
    }
    for name, figure in figures.items():
        figure.update_layout(paper_bgcolor="white")
        figure.write_image(DOCS / f"{name}.png", width=1100, scale=1.5)


if __name__ == "__main__":
    main()
