"""What Relume raises and warns of."""

from __future__ import annotations

from relume._text import without_secrets


class CheckpointError(Exception):
    """The base of Relume's errors."""

    def __init__(self, *texts: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in texts))


class SaveError(CheckpointError):
    """A save failed. Earlier checkpoints are untouched."""


class MismatchError(CheckpointError):
    """The live objects do not fit the checkpoint."""


class UnrecoverableError(CheckpointError):
    """Checkpoints were committed, but none that may be used can be made whole."""


class CheckpointWarning(UserWarning):
    """The job goes on, but someone should know.

        warnings.filterwarnings("ignore", "the archive is slower", relume.CheckpointWarning)

    It is never raised: under a filter that turns warnings into errors, it is logged.
    """


class Preempted(SystemExit):
    """The job has saved `step`, and must leave now for the given `reason`.

        try:
            train()
        except relume.Preempted as leaving:
            logger.info("stopped after step %d", leaving.step)
            raise

    Uncaught, it exits with code 75 (`EX_TEMPFAIL`).
    """

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(75)
        self.step = step
        self.reason = reason

    def __reduce__(self) -> tuple[type[Preempted], tuple[int, str]]:
        return Preempted, (self.step, self.reason)


class _OptionError(CheckpointError, ValueError):
    """A wrong argument; callers may catch it as either base."""


class _NewerFormatError(CheckpointError):
    """A file is intact, and from a later Relume."""


class _UnreachableError(CheckpointError):
    """The archive did not answer. That says nothing about what it holds."""


class _FencedError(SaveError):
    """The folder or the archive belongs to a later start, or to another run."""


class _FullError(SaveError):
    """A write has failed for lack of space."""


class _DamageError(UnrecoverableError):
    """One checkpoint can't be made whole. An older one may do."""


class _MissingExtraError(CheckpointError, ImportError):
    """An optional dependency is not installed."""


def _missing_extra(extra: str, purpose: str) -> _MissingExtraError:
    return _MissingExtraError(
        f"{purpose} needs Relume's '{extra}' extra. In Relume's source folder, run: pip install '.[{extra}]'"
    )
