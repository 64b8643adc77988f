import os
import shutil

import pytest
import torch
from hypothesis import settings

from attnres_lens.hooks.core.compiling import compile_in_use

settings.register_profile("seeded", derandomize=True, max_examples=15, deadline=None, database=None)
settings.load_profile("seeded")


def unavailable(reason):
    """A user's machine may lack a browser or a network. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_stays_compiled():
    """The recorder behaves differently in a process that uses torch.compile."""
    yield
    if compile_in_use():
        torch.compiler.reset()


@pytest.fixture(scope="session")
def pretrained():
    import attnres_lens as al

    def load(name):
        try:
            return al.load_model(name)
        except al.NotFoundError as error:
            unavailable(f"cannot download {name}: {error}")

    return load


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None) or unavailable("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()
