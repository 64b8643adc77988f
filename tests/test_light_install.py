"""What the two installs declare, and what a missing package says. `.ci/run` really installs the light one."""

import ast
import importlib.util
import re
import sys
import tomllib
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import xarray as xr
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import attnres_lens as al
from attnres_lens import cli, jupyter
from attnres_lens.missing_packages import OF_THE_WHOLE_INSTALL, OPTIONAL

ROOT = Path(__file__).parent.parent
WHOLE, LIGHT = (tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", "light"))
#: torch needs these, so every install has them.
COME_WITH_TORCH = {"jinja2", "typing-extensions"}
COME_WITH_XARRAY = {"pandas"}


def names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


@pytest.fixture
def uninstall(monkeypatch):
    """Make a package look absent, and forget our modules that have imported it."""

    def hide(package, *our_modules):
        class WithoutPackage(PathFinder):
            @classmethod
            def find_spec(cls, name, path=None, target=None):
                return None if name == package else PathFinder.find_spec(name, path, target)

        finders = [WithoutPackage if finder is PathFinder else finder for finder in sys.meta_path]
        monkeypatch.setattr(sys, "meta_path", finders)
        for name in list(sys.modules):
            if name.partition(".")[0] == package or name.startswith(our_modules):
                monkeypatch.delitem(sys.modules, name)

    return hide


def test_each_dependency_is_in_the_light_install_or_has_a_message():
    assert set(LIGHT["dependencies"]) < set(WHOLE["dependencies"])
    left_out = set(WHOLE["dependencies"]) - set(LIGHT["dependencies"])
    assert set(OF_THE_WHOLE_INSTALL.values()) <= left_out
    assert names(left_out) - names(OF_THE_WHOLE_INSTALL.values()) == COME_WITH_TORCH | COME_WITH_XARRAY
    assert [LIGHT[key] for key in ("requires-python", "scripts")] == [WHOLE["requires-python"], WHOLE["scripts"]]
    for extra, requirements in LIGHT.get("optional-dependencies", {}).items():
        assert requirements == WHOLE["optional-dependencies"][extra]


def test_all_that_is_declared_is_pinned():
    pinned = names(re.findall(r"^[\w.-]+==\S+", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert names(sum(WHOLE["optional-dependencies"].values(), WHOLE["dependencies"])) - pinned == set()


@pytest.mark.slow
def test_all_that_is_imported_is_declared():
    imported = set()
    for path in (ROOT / "attnres_lens").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    imported -= {"attnres_lens", *sys.stdlib_module_names, *OPTIONAL}
    declared, providers = names(WHOLE["dependencies"]), packages_distributions()
    assert {module for module in imported if not names(providers.get(module, [])) & declared} == set()


def test_a_missing_part_names_its_command(uninstall, monkeypatch):
    uninstall("plotly", "attnres_lens.plot")
    monkeypatch.delitem(vars(al), "plot", raising=False)
    with pytest.raises(al.LensError, match=r'needs plotly.*pip install "plotly>=7\.0"') as raised:
        _ = al.plot
    assert isinstance(raised.value, ModuleNotFoundError) and raised.value.name == "plotly"


def test_so_does_an_import_inside_a_function(uninstall):
    uninstall("wandb")
    with pytest.raises(al.LensError, match=r'pip install "wandb"$'):
        al.WandbLogger()


def test_the_command_line_says_it_without_a_traceback(uninstall, capsys):
    uninstall("tyro", "attnres_lens.cli.parsing")
    assert cli.main(["dashboard"]) == 2
    assert capsys.readouterr().err.startswith("error: This part of attnres-lens needs tyro")


def test_other_peoples_imports_are_as_they_were(uninstall):
    uninstall("plotly")
    assert importlib.util.find_spec("plotly") is None
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'plotly'$"):
        import plotly  # noqa: F401


def test_a_notebook_without_plotly_still_shows_datasets(uninstall):
    uninstall("plotly", "attnres_lens.plot", "attnres_lens.reporting")
    assert "temperature" in jupyter._to_html(xr.Dataset({"temperature": 3}))


def test_nothing_tells_anybody_to_install_the_project_by_name():
    """It is not on PyPI, where anybody could publish something under its name."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("attnres_lens/**/*.py"), *ROOT.glob("app/**/*.py")]
    by_name = re.compile(r"""pip install (-\S+ )*["']?attnres[-_]lens(?![-\w\[\]]* @)""")
    assert [path.name for path in paths if by_name.search(path.read_text(encoding="utf-8"))] == []
