"""DeepSpeed on two CPU ranks, by hand and through the Hugging Face Trainer. It needs DS_ACCELERATOR=cpu."""

import sys
from contextlib import nullcontext
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.accelerator import get_accelerator
from torch import nn

import attnres_lens as al
from workers.forking import run_cases
from workers.splittable import N_STEPS, OPTIONS, Splittable, batch_of, loss_of, whole_wiring

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
get_accelerator().is_fp16_supported = lambda: True
get_accelerator().supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]

HALF = {"fp16": {"enabled": True, "initial_scale_power": 10}}
#: The stage of ZeRO, and further settings.
SETTINGS = {
    "zero 1": (1, {}),
    "zero 2": (2, {}),
    "zero 3": (3, {}),
    "zero 2 in float16": (2, HALF),
    "zero 3 in float16": (3, HALF),
    "zero 1 in bfloat16": (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    "overflow": (2, {"fp16": {"enabled": True, "initial_scale_power": 30}}),
}


def config_of(stage, settings):
    zero = {"stage": stage, "reduce_bucket_size": 3000, "allgather_bucket_size": 3000}
    if stage == 3:
        zero["stage3_param_persistence_threshold"] = 0
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
    return sizes | {"zero_optimization": zero, "zero_allow_untested_optimizer": True} | settings


def own_weights(model):
    return torch.cat([getattr(weight, "ds_tensor", weight).detach().flatten() for weight in model.parameters()])


def train(stage, settings, path=None, **options):
    model = Splittable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = config_of(stage, settings)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
    # In ZeRO 1 the recorder is given the engine, and otherwise it has to find it.
    with al.Recorder(engine if stage == 1 else model, path, **OPTIONS, **options) if path else nullcontext() as rec:
        for step in range(N_STEPS):
            ids, targets, others = batch_of(step)
            with rec.step(step) if rec else nullcontext():
                for index, rows in enumerate(torch.arange(len(ids)).chunk(2)[dist.get_rank()].chunk(2)):
                    logits = engine(ids[rows], **{name: tensor[rows] for name, tensor in others.items()})
                    engine.backward(loss_of(logits, targets[rows]))
                    if step == 0 or index == 0:  # the update may be inside the block or after it
                        engine.step()
            if step:
                engine.step()
    return own_weights(model)


def is_unchanged_by_recording(stage, settings, path):
    wiring = whole_wiring() if settings else None  # discovery takes most of a case's time
    return torch.equal(train(stage, settings, path, wiring=wiring), train(stage, settings))


class WithLoss(nn.Module):
    """A module around the model, as Lightning has."""

    def __init__(self):
        super().__init__()
        self.model = Splittable()

    def forward(self, input_ids, targets, attention_mask, position_ids):
        return {"loss": loss_of(self.model(input_ids, attention_mask, position_ids), targets)}


class Rows(torch.utils.data.Dataset):
    """This rank's half of each step's rows. On a CPU the Trainer does not share them out itself."""

    def __len__(self):
        return 4 * N_STEPS

    def __getitem__(self, index):
        ids, targets, others = batch_of(index // 4)
        row = 4 * dist.get_rank() + index % 4
        columns = {"input_ids": ids, "targets": targets} | {name: others[name] for name in others if name != "places"}
        return {name: column[row] for name, column in columns.items()}


def through_the_trainer(path):
    model = WithLoss()
    arguments = transformers.TrainingArguments(
        path.with_suffix(".output"),
        deepspeed=config_of(3, {}),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=N_STEPS,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    callback = al.TrainerCallback(path, **OPTIONS)
    trainer = transformers.Trainer(model, arguments, train_dataset=Rows(), callbacks=[callback])
    trainer.train()
    return trainer.model_wrapped.zero_optimization_stage()


def refusal(stage, settings, path, **options):
    try:
        train(stage, settings, path, **options)
    except al.InputError as error:
        return str(error)


CASES = {name: (2, partial(is_unchanged_by_recording, *settings)) for name, settings in SETTINGS.items()}
CASES["probe"] = 2, partial(refusal, 2, {}, probe=batch_of(0)[0])
CASES["float16 without zero"] = 2, partial(refusal, 0, HALF)
CASES["trainer"] = 2, through_the_trainer

if __name__ == "__main__":
    al.TrainerCallback, transformers.Trainer  # noqa: B018  (imported before the fork)
    whole_wiring()
    run_cases(CASES)
