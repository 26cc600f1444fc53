"""The hooks of the Lightning callback. Each of Lightning's two packages has its own base class."""

from __future__ import annotations

from typing import Any

from ._training import EVALUATE, TRAIN, MonitorOwner, guarded


class LightningHooks(MonitorOwner):
    _has_unlogged_steps = False

    @guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._has_unlogged_steps = False
        # `trainer.log_dir` is a collective.
        self._start(trainer.default_root_dir, trainer.strategy.root_device.type == "cuda")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(has_failed=True)

    @guarded
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._has_unlogged_steps = True
        if not self._monitor or trainer.fit_loop._should_accumulate():
            return
        if trainer._logger_connector.should_update_logs:
            self._has_unlogged_steps = False
            self._log(trainer, TRAIN, "", _step(trainer))
        # A check can take a second, for which rank 0 should not wait.
        self._monitor.end_step()

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor and self._has_unlogged_steps:
            self._log(trainer, TRAIN, "", max(_step(trainer) - 1, 0))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor:
            self._monitor.enter(EVALUATE)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_evaluation(trainer, "val_")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_start(trainer, pl_module)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_evaluation(trainer, "test_")

    @guarded
    def _end_evaluation(self, trainer: Any, prefix: str) -> None:
        if not self._monitor:
            return
        self._monitor.enter(TRAIN)
        if trainer.sanity_checking:
            self._monitor.discard(EVALUATE)
        else:
            self._log(trainer, EVALUATE, prefix, _step(trainer))

    def _log(self, trainer: Any, phase: str, prefix: str, step: int) -> None:
        if self._monitor and (metrics := self._monitor.take(phase, step)):
            for logger in trainer.loggers:
                logger.log_metrics({prefix + name: it for name, it in metrics.items()}, step=step)


def _step(trainer: Any) -> int:
    """The step under which Lightning logs. `global_step` counts each optimizer, and runs ahead."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
