"""Trains `workload` under Lightning, with a log every 3 steps and a validation after the fourth."""

import importlib
import os

import torch
import workload
from torch.utils.data import DataLoader

options = workload.options
lightning = importlib.import_module(
    {"lightning": "lightning.pytorch"}.get(options.package, options.package)
)
MemprofCallback = importlib.import_module(f"memprof.{options.package}").MemprofCallback


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = workload.Network()

    def training_step(self, batch):
        loss = self.network(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.network(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Oracle(lightning.Callback):
    """Lightning's log counts steps from 0."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index % 2:
            workload.note("train", trainer.global_step - 1)
            trainer.should_stop |= workload.is_leak_reported()

    def on_validation_end(self, trainer, module):
        workload.note("sanity" if trainer.sanity_checking else "eval", trainer.global_step - 1)

    def teardown(self, trainer, module, stage):
        workload.finish(steps=trainer.global_step)


def logger(name):
    if name == "wandb":
        return lightning.loggers.WandbLogger(save_dir="out", offline=True)
    if name == "mlflow":
        return lightning.loggers.MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])
    return lightning.loggers.TensorBoardLogger("out")


def batches(count):
    return DataLoader([torch.ones(512, 16)] * count, batch_size=None)


if __name__ == "__main__":
    strategy = options.strategy
    if strategy != "auto":
        strategy = lightning.strategies.DDPStrategy(
            process_group_backend="gloo", start_method=strategy, find_unused_parameters=True
        )
    trainer = lightning.Trainer(
        default_root_dir="out", max_steps=workload.STEPS, accumulate_grad_batches=2,
        log_every_n_steps=3, val_check_interval=8, strategy=strategy, enable_checkpointing=False,
        enable_progress_bar=False, callbacks=[MemprofCallback(), Oracle()],
        logger=list(map(logger, options.logger)),
    )  # fmt: skip
    trainer.fit(Model(), batches(4 * workload.STEPS), batches(2))
