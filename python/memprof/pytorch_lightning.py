"""A callback for `pytorch_lightning`: `Trainer(callbacks=[MemprofCallback()])`."""

from pytorch_lightning import Callback

from ._lightning import LightningHooks

__all__ = ["MemprofCallback"]


class MemprofCallback(LightningHooks, Callback):
    """Adds peak, reserved and used GPU memory to the trainer's loggers, warns of leaks, and leaves
    an OOM's post-mortem in `default_root_dir`.
    """
