"""Run the notebooks and store their results, with each figure as a picture that any viewer shows: `make notebooks`."""

import base64
import os
import shutil
import sys
from pathlib import Path

import kaleido
import nbformat
from nbclient import NotebookClient

FIGURE = "application/vnd.plotly.v1+json"
WIDTH = 1100


def as_picture(figure: dict) -> dict[str, str]:
    figure["layout"]["paper_bgcolor"] = "white"
    size = {"format": "png", "width": WIDTH, "height": figure["layout"].get("height", 450)}
    browser = {"mathjax": False, "path": shutil.which(os.environ.get("CHROMIUM", "chromium"))}
    return {"image/png": base64.b64encode(kaleido.calc_fig_sync(figure, opts=size, kopts=browser)).decode()}


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False).execute()
    notebook.metadata.pop("widgets", None)
    for cell in (it for it in notebook.cells if it.cell_type == "code"):
        # Progress bars and libraries' notices say nothing of the results.
        cell.outputs = [
            it
            for it in cell.outputs
            if (it.get("name") != "stderr" and it.output_type != "display_data") or FIGURE in it.get("data", ())
        ]
        for output in cell.outputs:
            if FIGURE in output.get("data", ()):
                output.data = as_picture(output.data[FIGURE])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["PLOTLY_RENDERER"] = "plotly_mimetype"
    for notebook in map(Path, sys.argv[1:]):
        refresh(notebook)
