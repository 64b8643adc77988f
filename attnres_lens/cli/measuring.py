"""The commands that measure a model: `capture` and `audit`."""

import json
import math
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from attnres_lens.cli import launch
from attnres_lens.errors import InputError
from attnres_lens.text import read_text

DEFAULT_TEXT = (
    "The river had been rising for three days when the ferry stopped running. People who worked in the town walked the "
    "four miles to the old stone bridge, and those who could stay at home did. On the fourth morning the rain ended."
)
FAILED_CHECK = 1


@dataclass(frozen=True, kw_only=True)
class Measuring:
    text: str | None = None
    """What to measure on; by default a short English paragraph."""
    text_file: Path | None = None
    """A file with that text."""
    tokenizer: str | None = None
    """A Hugging Face name or folder, or "bytes"; by default the model's own."""
    revision: tuple[str, ...] = ()
    """Revisions of a Hugging Face model; also written NAME@REVISION."""
    dtype: Literal["auto", "float64", "float32", "float16", "bfloat16"] = "auto"
    """auto is the one that the model was saved in."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    trust_remote_code: bool = False
    """Run the Python code that is published with the model."""

    def given_text(self) -> str | None:
        if self.text is not None and self.text_file is not None:
            raise InputError("Give --text or --text-file, not both.")
        return self.text if self.text_file is None else read_text(self.text_file)

    def names(self, models: Sequence[str]) -> list[str]:
        return [f"{model}@{it}" if it else model for model in models for it in self.revision or [""]]

    def loading(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "device": self.device, "trust_remote_code": self.trust_remote_code}

    def given_tokenizer(self) -> Any:
        from attnres_lens.loading import load_tokenizer

        return self.tokenizer and load_tokenizer(self.tokenizer, self.trust_remote_code)


@dataclass(frozen=True, kw_only=True)
class Capture(Measuring):
    """Measure a model, or a series of its checkpoints, into a run."""

    models: Positional[tuple[str, ...]]
    """Hugging Face names, checkpoint folders, a folder of checkpoint-N folders, or package.module:function."""
    out: Path | None = None
    """The run; by default named after the model, in the folder of runs."""
    steps: tuple[int, ...] = ()
    """Each checkpoint's step; by default the number in its name."""
    per_token: bool = False
    """Also keep each token's mixing matrix."""
    grads: bool = True
    """Take gradients of the next-token loss."""
    tokens: int = 256
    """How many tokens, at most, the mixing matrix is solved on."""

    def run(self) -> None:
        text = self.given_text()
        if not self.models:
            raise InputError("Name a model, as in: attnres-lens capture openai-community/gpt2")
        from attnres_lens import analysis, capture_checkpoints, open_run

        out = self.out or launch.runs_folder() / f"{_run_name(self.models)}.zarr"
        capture_checkpoints(
            self.names(self.models),
            DEFAULT_TEXT if text is None else text,
            out,
            steps=self.steps or None,
            **self.loading(),
            tokenizer=self.given_tokenizer(),
            per_token=self.per_token,
            grads=self.grads,
            tokens=self.tokens,
        )
        run = open_run(out)
        last, count = analysis.record_at(run), run["depth"].sizes["step"]
        assert last is not None
        tokens, loss = int(last["n_tokens"]), float(last["loss"])
        said = f" loss {loss:.4f}," if self.grads or not math.isnan(loss) else ""
        print(
            f"{out}: {count} record{'s' * (count > 1)} of {last.sizes['source']} sources "
            f"on {tokens} token{'s' * (tokens > 1)};{said} "
            f"at most {float(last['unexplained'].max()):.1g} unexplained.\n"
            f"See it with: attnres-lens dashboard {shlex.quote(str(out.parent))}"
        )


def _run_name(models: Sequence[str]) -> str:
    path = Path(models[0].partition("@")[0].replace(":", "-")).absolute()
    if re.fullmatch(r"checkpoint-\d+", path.name):
        return f"{path.parent.name}-{path.name}" if len(models) == 1 else path.parent.name
    return path.name


@dataclass(frozen=True, kw_only=True)
class Audit(Measuring):
    """Name a model's residual scheme and its departures from the paper. Exits with 1 if there are any."""

    model: Positional[str]
    """A Hugging Face name, a checkpoint folder, or package.module:function."""
    fresh: bool = False
    """The model is untrained, so its weights must be uniform."""
    expect: Literal["standard", "scaled", "full", "block", "static", "other"] | None = None
    """Also exit with 1 if the scheme is another."""
    json: bool = False
    """Print JSON."""
    show_wiring: bool = False
    """Also print the wiring, as code that can be pasted back."""

    def run(self) -> int:
        text = self.given_text()
        if len(self.revision) > 1:
            raise InputError("An audit takes one revision.")
        from attnres_lens import audit, load_model
        from attnres_lens.hooks.core.inputs import SMALL_IDS

        with redirect_stdout(sys.stderr):  # whatever the model prints must not spoil the JSON
            model = load_model(self.names([self.model])[0], **self.loading())
            inputs = SMALL_IDS if text is None else text
            report = audit(model, inputs, fresh=self.fresh, tokenizer=self.given_tokenizer())
        ok = report.ok and self.expect in (None, report.scheme)
        if self.json:
            print(json.dumps(report.to_dict() | {"ok": ok}, indent=2))
        else:
            print(report, *([report.wiring] if self.show_wiring else []), sep="\n")
            if self.expect not in (None, report.scheme):
                print(f"Expected the scheme {self.expect}, but it is {report.scheme}.")
        return 0 if ok else FAILED_CHECK


COMMANDS = {"capture": Capture, "audit": Audit}
