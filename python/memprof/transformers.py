"""A callback for the Hugging Face Trainer: `Trainer(..., callbacks=[MemprofCallback()])`."""

from __future__ import annotations

import inspect
from typing import Any

from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback

from . import _figures
from ._training import EVALUATE, TRAIN, MonitorOwner, guarded

__all__ = ["MemprofCallback"]


class MemprofCallback(MonitorOwner, TrainerCallback):
    """Adds peak, reserved and used GPU memory to the Trainer's log, warns of leaks, and leaves an
    OOM's post-mortem in `output_dir`.
    """

    _is_training = False
    _has_unlogged_steps = False
    _has_seen_a_batch = False
    #: The dict of the last log, and the keys that were added to it.
    _added: tuple[dict[str, Any], list[str]] | None = None

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training, self._has_unlogged_steps = True, False
        self._run_before_loggers()
        phase = EVALUATE if getattr(args, "eval_on_start", False) else TRAIN
        self._start(args.output_dir, args.device.type == "cuda", phase)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.enter(TRAIN)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_unlogged_steps = True
        if self._monitor:
            self._monitor.end_step()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No hook comes between this and an evaluation's first batch.
        if self._monitor and control.should_evaluate:
            self._monitor.enter(EVALUATE)

    @guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.enter(EVALUATE)
            self._has_seen_a_batch = True
        elif not self._is_training and args.device.type == "cuda":
            # No hook comes before the first batch of an evaluation outside `train()`.
            self._has_seen_a_batch = False
            self._run_before_loggers()
            self._start(args.output_dir, True, EVALUATE)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not self._monitor:
            return
        # The Trainer's own logs are told apart by their keys. A user's may be on one rank only.
        runtimes = (str(key) for key in logs if str(key).endswith("_runtime"))
        prefix = next(runtimes, "").removesuffix("runtime")
        if prefix not in ("", "train_") and "loss" not in logs:
            phase = EVALUATE
        elif ("loss" in logs or "train_loss" in logs) and self._has_unlogged_steps:
            phase, prefix, self._has_unlogged_steps = TRAIN, "", False
        else:
            return
        metrics = self._monitor.take(phase, state.global_step)
        if not self._is_training:
            metrics = _figures.with_partial_peaks(metrics, self._has_seen_a_batch)
        metrics = {prefix + name: value for name, value in metrics.items()}
        logs.update(metrics)
        self._added = logs, list(metrics)
        # The Trainer has already put a copy of the log into its history.
        if state.log_history:
            state.log_history[-1].update(metrics)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restore_metrics()
        if not self._is_training:
            self._stop()

    def on_predict(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_training:
            self._stop()
        elif self._monitor:
            self._monitor.discard(EVALUATE)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restore_metrics()
        self._is_training = False
        self._stop()

    def _restore_metrics(self) -> None:
        """The Trainer returns the dict that it logged, and a hyperparameter search adds that up."""
        (logs, names), self._added = self._added or ({}, []), None
        for name in names:
            logs.pop(name, None)

    def _run_before_loggers(self) -> None:
        """The Trainer puts a user's callbacks after its loggers, and gives them only the stack as a
        way to its list. Moving back in that list does not disturb the loop that is running over it.
        """
        frame = inspect.currentframe()
        while frame and frame.f_code is not CallbackHandler.call_event.__code__:
            frame = frame.f_back
        callbacks = frame.f_locals["self"].callbacks if frame else []
        if self in callbacks:
            own = callbacks.index(self)
            # That callback decides whether a step is followed by an evaluation.
            flow = (
                i for i, it in enumerate(callbacks[:own]) if isinstance(it, DefaultFlowCallback)
            )
            callbacks.insert(next(flow, -1) + 1, callbacks.pop(own))
