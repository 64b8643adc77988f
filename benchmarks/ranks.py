"""What one record costs on a large cluster: `python benchmarks/ranks.py`.

The ranks are threads that run the recorder's own meeting, each with tokens of its own. What they send the writing rank
is kept in files, and a new process then takes the writer's part with them, so that its memory can be measured alone.
"""

import resource
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import tyro

import attnres_lens as al
from attnres_lens.hooks.core.inputs import prepare
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.sampling import PADDING
from attnres_lens.hooks.measure.token_totals import totals_of
from attnres_lens.hooks.recording.parallel.conversations import Conversation, Subject
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters
from attnres_lens.hooks.recording.parallel.layout import Layout
from attnres_lens.hooks.recording.parallel.links import decode, encode
from attnres_lens.hooks.recording.parallel.meeting import Meeting
from attnres_lens.hooks.recording.record_builder import RecordBuilder
from attnres_lens.hooks.recording.step_order import StepPlace
from attnres_lens.hooks.recording.step_report import StepReport, TrainingGradients
from attnres_lens.models import ModelConfig, Transformer

SAMPLE = 256
MB = 1e6


class SimulatedMailbox:
    """Carries encoded messages between threads, and keeps those for rank 0 in a folder."""

    lock = threading.Lock()
    messages: ClassVar[defaultdict[tuple, Future]] = defaultdict(Future)
    bytes_sent: ClassVar[Counter[int]] = Counter()

    def __init__(self, rank: int, n_ranks: int, folder: Path) -> None:
        self.rank, self.n_ranks, self._folder = rank, n_ranks, folder

    def send(self, peer: int, _subject: Subject, topic: str, content: Any) -> None:
        """Deliver a message, and count its bytes."""
        data = encode(content)
        if peer == 0:
            data.numpy().tofile(self._folder / f"{topic}-{self.rank}")
        with self.lock:
            self.bytes_sent[self.rank] += len(data)
            self.messages[self.rank, peer, topic].set_result(data)

    def receive(self, peer: int, _subject: Subject, topic: str) -> Any:
        """Wait for a message."""
        with self.lock:
            message = self.messages[peer, self.rank, topic]
        data = message.result(timeout=600)
        del self.messages[peer, self.rank, topic]
        return decode(data)


class KeptMailbox:
    """The writer's mailbox at its fullest: all messages on a topic have come before it reads the first."""

    def __init__(self, n_ranks: int, folder: Path) -> None:
        self.rank, self.n_ranks, self._folder = 0, n_ranks, folder
        self._arrived: dict[str, Any] = {}

    def send(self, _peer: int, _subject: Subject, _topic: str, content: Any) -> None:
        """Encode a message, which nobody needs."""
        encode(content)

    def receive(self, peer: int, _subject: Subject, topic: str) -> Any:
        """Return a kept message."""
        if not self._arrived:
            self._arrived = {path.name: load(path) for path in self._folder.glob(f"{topic}-*")}
        return self._arrived.pop(f"{topic}-{peer}")


def load(path: Path) -> Any:
    """Return the message in a file."""
    return decode(torch.from_numpy(np.fromfile(path, np.uint8)))


def one_report(layers: int, n_tokens: int) -> tuple[StepReport, dict[str, Any]]:
    """Return a rank's report and the run's attributes. A report's size does not depend on the width, so it is small."""
    torch.manual_seed(0)
    model = Transformer(ModelConfig(residual="block", block_size=8, n_layers=layers, d_model=32))
    ids, wiring, options = torch.randint(256, (1, SAMPLE)), model.lens_wiring(), MeasureOptions()
    measurement = probe(model, [prepare(model, ids, None)], wiring, options).measurement
    tokens = map_tensors(lambda rows: rows[torch.arange(n_tokens) % SAMPLE], measurement.tokens)
    totals = totals_of(
        tokens, torch.arange(n_tokens) == 0, options.statistics.degrees, measurement.totals.peak_channels
    )
    model(ids).sum().backward()
    held = HeldParameters(model, wiring, Engine(), Layout.of(None, 0, 1))
    report = StepReport(
        0,
        passes={0: replace(measurement, tokens=tokens, totals=totals)},
        training=TrainingGradients([held.read(None)], [], is_scaled=False),
        vectors=[held.vectors],
        weights_sample=torch.zeros(1),
    )
    return report, provenance.describe(model, options, {"kind": "training batches"})


def meet(report: StepReport, mailbox: Any) -> Any:
    """Take a rank's part in the meeting, with keys of its own."""
    measurement = report.passes[0]
    generator = torch.Generator().manual_seed(mailbox.rank)
    keys = torch.randint(PADDING, measurement.tokens.key.shape, generator=generator)
    sample = replace(measurement.sample, key=keys.sort().values[:SAMPLE])
    own = replace(report, passes={0: replace(measurement, tokens=replace(measurement.tokens, key=keys), sample=sample)})
    meeting = Meeting(Layout.of(None, mailbox.rank, mailbox.n_ranks), [], None, SAMPLE)
    return meeting.hold(Conversation(mailbox, Subject(0, 0, "report")), own)


def simulate(ranks: int, tokens: int, layers: int, folder: Path) -> Counter[int]:
    """Run all ranks, and return the bytes that each has sent."""
    report, attrs = one_report(layers, tokens // ranks)
    encode((report, attrs)).numpy().tofile(folder / "own")
    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(lambda rank: meet(report, SimulatedMailbox(rank, ranks, folder)), range(ranks)))
    return SimulatedMailbox.bytes_sent


def peak_bytes() -> int:
    """Return the most memory that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write(ranks: int, folder: Path) -> tuple[int, float]:
    """Take the writer's part. Return the bytes that it needed beyond its imports, and the seconds of CPU."""
    before, start = peak_bytes(), time.process_time()
    report, attrs = load(folder / "own")
    builder = RecordBuilder(folder / "run.zarr", attrs, MeasureOptions(), None, False, print)
    whole = meet(report, KeptMailbox(ranks, folder))
    builder.add(StepPlace(0, 0, True, None), whole)
    builder.writer.close("finished")
    return peak_bytes() - before, time.process_time() - start


def main(ranks: int = 512, tokens: int = 2**22, layers: int = 80) -> None:
    """Print what the ranks send for one record, and what the writer needs to make it."""
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        folder = Path(name)
        sent = pool.submit(simulate, ranks, tokens, layers, folder).result()
        received = sum(path.stat().st_size for path in folder.glob("*-*"))
        memory, seconds = pool.submit(write, ranks, folder).result()
        record = al.open_run(folder / "run.zarr")["depth"].isel(step=0)
        print(f"{ranks} ranks, {layers} layers: {int(record['n_tokens']):,} tokens, {int(record['n_solved'])} solved")
    print(f"a rank sends {np.median(list(sent.values())) / MB:.1f} MB (median), {max(sent.values()) / MB:.0f} at most")
    print(f"the writer receives {received / MB:.0f} MB, and needs {memory / MB:.0f} MB and {seconds:.1f} s of CPU")


if __name__ == "__main__":
    tyro.cli(main)
