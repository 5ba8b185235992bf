"""Late copies that are as late as they can be."""

import threading

from relume._engine.save.overlap import Overlap


def delay_copies(monkeypatch):
    """Keep each overlap's copy from running until something holds for it. Returns the list of their events."""
    events, create, copy, hold = [], Overlap.__init__, Overlap.copy, Overlap.hold

    def init(self, *arguments):
        create(self, *arguments)
        self.may_copy = threading.Event()
        events.append(self.may_copy)

    monkeypatch.setattr(Overlap, "__init__", init)
    monkeypatch.setattr(Overlap, "copy", lambda self: self.may_copy.wait(60) and copy(self))
    monkeypatch.setattr(Overlap, "hold", lambda self: self.may_copy.set() or hold(self))
    return events
