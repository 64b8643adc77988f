"""Nothing in a step waits for the device.

Fake tensors have shapes and a device but no values, so any attempt to read one on the host raises.
"""

from dataclasses import replace

import pytest
import torch
from oracles import BY_HAND, assert_same_record, gpt2, last_record, next_token_loss, ours, tokens
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import attnres_lens as al
from attnres_lens.hooks.measure import transfer
from attnres_lens.hooks.recording.jobs import Jobs
from attnres_lens.hooks.recording.step_report import StepReport

pytestmark = pytest.mark.slow


class Transfers(TorchDispatchMode):
    """Notes, for each copy to the host, whether it lets the host go on."""

    def __init__(self):
        super().__init__()
        self.non_blocking = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten._to_copy.default and args[0].device.type != result.device.type == "cpu":
            self.non_blocking.append(kwargs.get("non_blocking", False))
        return result


@pytest.mark.parametrize("probe", [False, True], ids=["live", "probe"])
@pytest.mark.parametrize("solved", [False, True], ids=["reported", "solved"])
def test_a_record_is_one_transfer_and_no_hook_reads_a_value(tmp_path, monkeypatch, solved, probe):
    model = ours()
    wiring = al.find_wiring(model, tokens(), wiring=BY_HAND if solved else None)
    monkeypatch.setattr(transfer, "_arrival", lambda _: None)
    monkeypatch.setattr(
        torch, "autocast", lambda *_, **__: torch.no_grad() if not torch.is_grad_enabled() else torch.enable_grad()
    )
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    parts, leave = [], StepReport.leave_device
    monkeypatch.setattr(StepReport, "leave_device", lambda part: parts.append(part) or leave(part))
    # The background thread would wait for values that fake tensors do not have.
    monkeypatch.setattr(Jobs, "submit", lambda *_, **__: None)
    with al.Recorder(model, tmp_path / "run.zarr", every=1, wiring=wiring, probe=tokens() if probe else None) as rec:
        with rec.step(0):  # the first record checks its input, once
            next_token_loss(model, tokens()).backward()
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            model.zero_grad()
            model._apply(lambda weight: fake.from_tensor(weight.detach()).to("meta"))
            if probe:
                batch = rec._model.probe_batch
                rec._model.probe_batch = replace(batch, call=batch.call.map(lambda tensor: tensor.to("meta")))
            ids = tokens().to("meta")
            with Transfers() as transfers:
                with rec.step(1):
                    for _ in range(2):
                        loss = next_token_loss(model, ids, attention_mask=ids > 0)
                        loss.backward()
                assert transfers.non_blocking == [True]
                rec.log(1, loss=loss)
                assert transfers.non_blocking == [True]
            part = parts[-1]
            measurement = part.probed.measurement if probe else part.passes[0]
            assert part.fault is None and measurement.sample.solution.fit.coefficient.shape[1:] == (7, 7)
            rec.__exit__(InterruptedError, None, None)  # a finished run would read the final weights


def test_tensors_of_all_types_survive_being_packed_into_one_transfer():
    values = {"flag": torch.tensor([True, False, True]), "single": torch.randn(3, 5).T, "long": torch.tensor(2**62)}
    packed, layout = transfer.pack(values)
    assert packed.shape == (3 + 15 * 4 + 8,)
    assert {name: tensor.tolist() for name, tensor in transfer.unpack(packed, layout).items()} == {
        name: tensor.tolist() for name, tensor in values.items()
    }


@pytest.mark.cuda
@pytest.mark.parametrize("make", [ours, gpt2])
def test_on_cuda_a_step_never_synchronises_and_gives_the_record_of_the_cpu(tmp_path, make):
    model, ids = make().cuda(), tokens().cuda()
    with al.Recorder(model, tmp_path / "run.zarr", every=1) as rec:
        for step in range(2):
            model.zero_grad()
            torch.cuda.set_sync_debug_mode("error" if step and make is ours else "default")
            try:
                with rec.step(step):
                    loss = next_token_loss(model, ids)
                    loss.backward()
                rec.log(step, loss=loss)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert al.open_run(tmp_path / "run.zarr")["depth"].sizes["step"] == 2
    assert_same_record(last_record(tmp_path / "run.zarr"), al.capture(make(), tokens()), rtol=1e-3, atol=1e-5)
