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
    """Draw a plotly `figure` as a PNG, and return it as a notebook stores an output."""
    figure["layout"]["paper_bgcolor"] = "white"
    size = {"format": "png", "width": WIDTH, "height": figure["layout"].get("height", 450)}
    browser = {"mathjax": False, "path": shutil.which(os.environ.get("CHROMIUM", "chromium"))}
    picture = kaleido.calc_fig_sync(figure, opts=size, kopts=browser)
    return {"image/png": base64.b64encode(picture).decode()}


def is_result(output: nbformat.NotebookNode) -> bool:
    """Tell a cell's results from progress bars and libraries' notices."""
    if FIGURE in output.get("data", ()):
        return True
    return output.get("name") != "stderr" and output.output_type != "display_data"


def refresh(path: Path) -> None:
    """Run the notebook at `path`, and write it back with its results."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False).execute()
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if is_result(output)]
        for output in cell.outputs:
            if FIGURE in output.get("data", ()):
                output.data = as_picture(output.data[FIGURE])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["PLOTLY_RENDERER"] = "plotly_mimetype"
    for notebook in map(Path, sys.argv[1:]):
        refresh(notebook)
