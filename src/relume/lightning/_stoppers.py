"""Why each `EarlyStopping` has stopped the run. Before Lightning 2.6, the callback does not keep that itself."""

from __future__ import annotations

from functools import partial
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping

from relume._frameworks.patches import Original, Patches
from relume.lightning._internals import wrap_verdict

_NONE, _PATIENCE, _LIMIT = "NOT_STOPPED", "PATIENCE_EXHAUSTED", "LIMIT"


class Stoppers:
    """A Trainer's `EarlyStopping` callbacks."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._all: list[Any] = [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]
        self.reasons: dict[str, str] = {}
        """By their `state_key`, for those that have stopped and have no `stopping_reason`. It is saved."""
        for each in self._all:
            if not hasattr(each, "stopping_reason"):
                wrap_verdict(patches, each, partial(self._judge, each))

    def _judge(self, stopper: Any, judge: Original, current: Any) -> Any:
        waited, verdict = stopper.wait_count, judge(current)
        if verdict[0]:
            self.reasons[stopper.state_key] = _PATIENCE if stopper.wait_count > waited else _LIMIT
        return verdict

    def _reason(self, stopper: Any) -> str:
        own = stopper.stopping_reason.name if hasattr(stopper, "stopping_reason") else _NONE
        return self.reasons.get(stopper.state_key, own)

    def have_stopped(self) -> bool:
        return any(self._reason(each) != _NONE for each in self._all)

    def stay_stopped(self) -> bool:
        """For a restored run that has stopped early: whether that holds. More patience lets it go on."""
        patient = [each for each in self._all if self._reason(each) == _PATIENCE and each.wait_count < each.patience]
        for each in patient:
            self.reasons.pop(each.state_key, None)
            each.stopped_epoch = 0
            if hasattr(each, "stopping_reason"):
                each.stopping_reason, each.stopping_reason_message = type(each.stopping_reason).NOT_STOPPED, None
        return not patient or self.have_stopped()
