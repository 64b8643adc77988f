"""A short training with two planted faults."""

import torch
from oracles import next_token_loss, ours

import attnres_lens as al

#: At the first step a row of the batch is `BAD_TEXT`. At the second, the weights of `CULPRIT` take a long step uphill.
BAD_BATCH, BAD_UPDATE, CULPRIT = 40, 60, "mlp.1"
BAD_TEXT = "<b>$x$ ![](y)"


def batch(step):
    """Rows that count upwards, which a model learns in a few steps. Their ends are random, so the loss levels off."""
    ids = torch.randint(8, (4, len(BAD_TEXT)), generator=torch.Generator().manual_seed(step))
    ids[:, :-3] = (ids[:, :1] + torch.arange(len(BAD_TEXT) - 3)) % 8
    ids += ord("a")
    if step == BAD_BATCH:
        ids[2] = torch.tensor(list(BAD_TEXT.encode()))
    return ids


def train_with_faults(path):
    """Record the training, and return its model and each step's loss."""
    model, losses = ours("standard", n_layers=2, d_model=32), []
    own = list(model.layers[1].mlp.parameters())
    culprit = [weight for weight in own if weight.ndim == 2]
    others = [weight for weight in model.parameters() if all(weight is not other for other in culprit)]
    optimizer = torch.optim.AdamW([{"params": culprit}, {"params": others}], 1e-2, fused=True)
    with al.Recorder(model, path, every=50, tokens=16, spikes=True) as rec:
        for step in range(BAD_UPDATE + 8):
            optimizer.param_groups[0]["lr"] = -1 if step == BAD_UPDATE else 1e-2
            with rec.step(step):
                loss = next_token_loss(model, batch(step))
                loss.backward()
            rec.log(step, loss=loss, **{"<i>Speed/lr": step / 100, "never": float("nan")})
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    return model, losses
