import pytest
import torch
from oracles import hooks_on, last_record

import attnres_lens as al


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture
def record(tmp_path):
    """Run `body(model)` as one recorded step, and check its gradients against an unhooked twin's."""
    paths = (tmp_path / f"{n}.zarr" for n in range(99))

    def run(make, body, mask=None, **options):
        twin = make()
        body(twin)
        model, path = make(), next(paths)
        with al.Recorder(model, path, **options) as rec, rec.step(0, mask=mask):
            body(model)
        for ours_, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours_.grad, theirs.grad, rtol=0, atol=0, equal_nan=True)
        assert len(hooks_on(model)) == len(hooks_on(twin))
        return last_record(path), twin

    return run
