import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from oracles import next_token_loss, ours, tokens
from zoo.families import FAMILIES

import attnres_lens as al
from attnres_lens.schema import VARIABLES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_every_python_snippet_runs(pretrained, tmp_path, monkeypatch, capsys):
    pretrained("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    model = ours()
    scope = {"model": model, "batches": [tokens()] * 2, "compute_loss": next_token_loss, "board": Mock()}
    scope["optimizer"] = torch.optim.SGD(model.parameters())
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for snippet in re.findall(r"```python\n(.*?)```", read(page), re.DOTALL):
            exec(snippet, scope)
    assert list(al.open_runs("runs")) == ["logged", "mine", "saved"]
    assert scope["mixing"].values == pytest.approx(1, abs=1e-4)
    assert "Scheme: standard" in capsys.readouterr().out


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([-\w]*)\)", re.sub("`.*?`", "", read(page))):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.+)", read(path), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^-\w ]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page.name,
                anchor,
            )


def test_the_manual_has_every_variable_and_every_model_tried():
    assert [name for name in VARIABLES if f"`{name}`" not in read("docs/quantities.md")] == []
    assert [name for name in al.__all__ if f"`al.{name}`" not in read("docs/interface.md")] == []
    assert re.findall(r"^\| (.+?) \| \d", read("docs/models-tried.md").split("## Checked")[1], re.M) == sorted(FAMILIES)
