"""The commands that measure a model: `capture` and `audit`."""

import json
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from attnres_lens.cli import launch
from attnres_lens.errors import InputError, LensError, require_count
from attnres_lens.files import PathLike
from attnres_lens.text import read_lines

DEFAULT_TEXT = (
    "The river had been rising for three days when the ferry stopped running. People who worked in the town walked the "
    "four miles to the old stone bridge, and those who could stay at home did. On the fourth morning the rain ended."
)
FAILED_CHECK = 1

#: The text is measured as one sequence, so memory grows with it. Linux puts the same limit on a --text argument.
MAX_TEXT_BYTES = 128 * 1024
#: The lens runs the head once for each reader, so it reads only the beginning of a corpus.
LENS_DOCUMENTS = 16


@dataclass(frozen=True, kw_only=True)
class MeasuringOptions:
    """These options are shared by the commands that measure a model."""

    text: str | None = None
    """What to measure on; by default a short English paragraph."""
    text_file: Path | None = None
    """A file with that text, of at most 128 KiB."""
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
    stack: Literal["encoder", "decoder"] | None = None
    """Which stack of an encoder-decoder; by default the decoder."""

    def given_text(self) -> str | None:
        """Return the text of --text or --text-file, or None if there is neither."""
        if self.text is not None and self.text_file is not None:
            raise InputError("Give --text or --text-file, not both.")
        return self.text if self.text_file is None else _read_short_text(self.text_file)

    def with_revisions(self, models: Sequence[str]) -> list[str]:
        """Return each of `models` at each revision, as names that `load_model` takes."""
        revisions = self.revision or [""]
        return [f"{model}@{revision}" if revision else model for model in models for revision in revisions]

    def loading_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `load_model`."""
        return {"dtype": self.dtype, "device": self.device, "trust_remote_code": self.trust_remote_code}

    def given_tokenizer(self) -> Any:
        """Load the tokenizer of --tokenizer. Return None if the model's own is to be used."""
        from attnres_lens.loading import load_tokenizer

        return load_tokenizer(self.tokenizer, self.trust_remote_code) if self.tokenizer else None


def _read_short_text(path: Path) -> str:
    """Read a text file, but stop and refuse it as soon as it is known to be too long."""
    lines = []
    n_bytes = 0
    for line in read_lines(path, MAX_TEXT_BYTES):
        lines.append(line)
        n_bytes += len(line.encode())
        if n_bytes > MAX_TEXT_BYTES:
            raise InputError(
                f"{path} is too long: the limit is {MAX_TEXT_BYTES // 1024} KiB of text, since it is measured as one "
                "sequence. Give a part that fits the model's context, or call al.capture from Python."
            )
    return "".join(lines)


@dataclass(frozen=True, kw_only=True)
class CaptureCommand(MeasuringOptions):
    """Measure a model, or a series of its checkpoints, into a run."""

    models: Positional[tuple[str, ...]]
    """Hugging Face names, checkpoint folders, a folder of checkpoint-N folders, or package.module:function."""
    out: str | None = None
    """The run, as a path or a URL; by default named after the model, in the folder of runs."""
    steps: tuple[int, ...] = ()
    """Each checkpoint's step; by default the number in its name."""
    per_token: bool = False
    """Also keep each token's mixing matrix."""
    grads: bool = True
    """Take gradients of the next-token loss."""
    tokens: int = 256
    """How many tokens, at most, the mixing matrix is solved on."""
    corpus: Path | None = None
    """Measure on the documents in this file or folder, in any format that train reads."""
    batch_size: int = 8
    """How many documents of the corpus go into one pass."""
    max_length: int = 1024
    """The corpus's documents are cut to this many tokens, or to the model's context if that is shorter."""
    field: str = "text"
    """The key that holds the text in a corpus of JSON or JSON Lines."""
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a corpus of .bin files."""
    audit: bool = True
    """Also audit the model, and keep the result with the run."""
    lens: bool = True
    """Also keep the last checkpoint's logit lens; of a corpus, on its first 16 documents."""

    def run(self) -> None:
        """Capture the models into a run, and print what it holds."""
        inputs, reading = self._inputs()
        if not self.models:
            raise InputError("Name a model, as in: attnres-lens capture openai-community/gpt2")
        out = launch.output_location(self.out, f"{_run_name(self.models)}.zarr")
        import torch

        from attnres_lens import capture_checkpoints

        lens_inputs, lens_reading = inputs, reading
        if self.corpus is not None:
            lens_inputs, lens_reading = list(islice(inputs, LENS_DOCUMENTS)), reading | {"batch_size": 1}
            inputs = chain(lens_inputs, inputs)
        tokenizer = self.given_tokenizer()
        # The model is loaded again below, and a function that draws its weights must then draw the same ones.
        with torch.random.fork_rng(devices=[]):
            capture_checkpoints(
                self.with_revisions(self.models),
                inputs,
                out,
                steps=self.steps or None,
                **self.loading_options(),
                tokenizer=tokenizer,
                per_token=self.per_token,
                grads=self.grads,
                tokens=self.tokens,
                stack=self.stack,
                **reading,
            )
        print(f"{out}: {self._summary(out)}", flush=True)
        self._examine(out, lens_inputs, lens_reading | {"tokenizer": tokenizer})
        print(f"See it with: attnres-lens dashboard {shlex.quote(str(out.parent))}")

    def _examine(self, out: PathLike, lens_inputs: Any, lens_options: dict[str, Any]) -> None:
        """Add the audit and the last checkpoint's lens, where the run lacks them. The run is whole without either."""
        from attnres_lens import load_model, open_run
        from attnres_lens.analysis.effects import each_lens
        from attnres_lens.examining import add_audit, add_lens
        from attnres_lens.hooks.core.inputs import SMALL_IDS

        run = open_run(out)
        checkpoints = run.attrs["series"]["checkpoints"]
        last_step = max(map(int, checkpoints))
        steps_with_lens = [int(lens.coords.get("step", 0)) for lens in each_lens(run, None).values()]
        needs_lens = self.lens and last_step not in steps_with_lens and run.attrs.get("stack") != "encoder"
        needs_audit = self.audit and "audit" not in run.attrs
        if not needs_lens and not needs_audit:
            return
        with _as_extra("audit and no lens"):
            model = load_model(checkpoints[str(last_step)], **self.loading_options())
            if needs_audit:
                with _as_extra("audit"):
                    add_audit(model, SMALL_IDS, out)
            if needs_lens:
                with _as_extra("lens"):
                    add_lens(model, lens_inputs, out, last_step, **lens_options)

    def _inputs(self) -> tuple[Any, dict[str, Any]]:
        """Return what to measure on, and the options of `capture` that say how to read it."""
        text = self.given_text()
        if self.corpus is None:
            return DEFAULT_TEXT if text is None else text, {}
        if text is not None:
            raise InputError("Give --corpus or a text, not both.")
        require_count("--batch-size", self.batch_size)
        require_count("--max-length", self.max_length)
        from attnres_lens.cli.corpus_files import documents_at

        documents = documents_at(self.corpus, self.field, self.token_dtype, self.max_length)
        return documents, {"batch_size": self.batch_size, "max_length": self.max_length}

    def _summary(self, out: PathLike) -> str:
        from attnres_lens import analysis, open_run

        run = open_run(out)
        last = analysis.record_at(run)
        assert last is not None
        records = _counted(run["depth"].sizes["step"], "record")
        tokens = _counted(int(last["n_tokens"]), "token")
        data = run.attrs["data"]
        if self.corpus is not None:
            cut = f" ({data['cut']} cut to {data['max_length']} tokens)" if data["cut"] else ""
            tokens += f" of {_counted(data['sequences'], 'document')}{cut}"
        loss = float(last["loss"])
        loss_clause = f" loss {loss:.4f}," if self.grads or not math.isnan(loss) else ""
        unexplained = float(last["unexplained"].max())
        return (
            f"{records} of {last.sizes['source']} sources on {tokens};{loss_clause} "
            f"at most {unexplained:.1g} unexplained."
        )


@contextmanager
def _as_extra(name: str) -> Iterator[None]:
    """Say why an addition to a finished run failed, and go on. Running out of memory is a `RuntimeError`."""
    try:
        yield
    except (LensError, RuntimeError) as error:
        print(f"The run has no {name}. {error}", file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _run_name(models: Sequence[str]) -> str:
    """Name a run after its first model. A folder called `checkpoint-N` says little, so its parent's name is used."""
    without_revision = models[0].partition("@")[0]
    path = Path(without_revision.replace(":", "-")).absolute()
    if not re.fullmatch(r"checkpoint-\d+", path.name):
        return path.name
    return f"{path.parent.name}-{path.name}" if len(models) == 1 else path.parent.name


@dataclass(frozen=True, kw_only=True)
class AuditCommand(MeasuringOptions):
    """Name a model's residual scheme and its departures from the paper. Exits with 1 if there are any."""

    model: Positional[str]
    """A Hugging Face name, a checkpoint folder, or package.module:function."""
    fresh: bool = False
    """The model is untrained, so its weights must be uniform."""
    expect: Literal["standard", "scaled", "full", "block", "static", "postnorm", "channel_scaled", "other"] | None = (
        None
    )
    """Also exit with 1 if the scheme is another."""
    json: bool = False
    """Print JSON."""
    show_wiring: bool = False
    """Also print the wiring, as code that can be pasted back."""

    def run(self) -> int:
        """Audit the model, print the report, and return the exit status."""
        text = self.given_text()
        if len(self.revision) > 1:
            raise InputError("An audit takes one revision.")
        from attnres_lens import audit, load_model
        from attnres_lens.hooks.core.inputs import SMALL_IDS

        with redirect_stdout(sys.stderr):  # whatever the model prints must not spoil the JSON
            (name,) = self.with_revisions([self.model])
            model = load_model(name, **self.loading_options())
            inputs = SMALL_IDS if text is None else text
            report = audit(model, inputs, fresh=self.fresh, tokenizer=self.given_tokenizer(), stack=self.stack)
        is_expected = self.expect in (None, report.scheme)
        ok = report.ok and is_expected
        if self.json:
            print(json.dumps(report.to_dict() | {"ok": ok}, indent=2))
        else:
            print(report)
            if self.show_wiring:
                print(report.wiring)
            if not is_expected:
                print(f"Expected the scheme {self.expect}, but it is {report.scheme}.")
        return 0 if ok else FAILED_CHECK


COMMANDS = {"capture": CaptureCommand, "audit": AuditCommand}
