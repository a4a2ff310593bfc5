"""The runs behind the trainers' frozen checkpoints. Their arithmetic is exact, so any CPU gives the same."""

import torch
from torch import nn

STEP = 6
"""The step that is frozen: the middle of the second epoch, in a run of 10 steps."""
ROWS = torch.arange(24.0).view(8, 3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.steps_taken = nn.Parameter(torch.zeros(3)), 0

    def forward(self, x):
        self.steps_taken += 1
        return {"loss": (self.weight * x * torch.randint(8, (3,))).sum()}

    def optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.5)

    def result(self):
        return self.steps_taken, self.weight.tolist()


def transformers(output, attached):
    from transformers import Trainer, TrainingArguments

    from distckpt.integrations.transformers import attach

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = TrainingArguments(
        str(output), max_steps=10, per_device_train_batch_size=2, max_grad_norm=0, **quiet
    )
    model = Model()
    trainer = Trainer(model, args, train_dataset=[{"x": row} for row in ROWS], optimizers=model.optimizers())
    if attached:
        attach(trainer, save_every=STEP)
    trainer.train()
    return model.result()


def lightning(output, attached):
    from lightning.pytorch import LightningModule, Trainer

    from distckpt.integrations.lightning import attach

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            optimizer, scheduler = self.model.optimizers()
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, module = Trainer(accelerator="cpu", max_steps=10, default_root_dir=output, **quiet), Module()
    if attached:
        attach(trainer, save_every=STEP, keep_last=2)
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, 2, shuffle=True))
    return module.model.result()
