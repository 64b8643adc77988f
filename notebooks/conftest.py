import os

import pytest
from huggingface_hub import hf_hub_download


def pytest_runtest_setup(item):
    """Skip the GPT-2 notebook where the model cannot be downloaded. In CI it must run."""
    if "gpt2" in item.path.name and not os.environ.get("CI"):
        try:
            hf_hub_download("openai-community/gpt2", "model.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download GPT-2: {error}")
