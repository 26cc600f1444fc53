"""A callback for `lightning.pytorch`: `Trainer(callbacks=[MemprofCallback()])`."""

from lightning.pytorch import Callback

from ._lightning import LightningHooks

__all__ = ["MemprofCallback"]


class MemprofCallback(LightningHooks, Callback):
    """Adds peak, reserved and used GPU memory to the trainer's loggers, warns of leaks, and leaves
    an OOM's post-mortem in `default_root_dir`.
    """
