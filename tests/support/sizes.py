"""Smaller sizes than the format's, so that a few kilobytes span blocks, cells and rounds."""

from dataclasses import replace
from unittest import mock

from relume._format.sizes import sizes


def scaled(**others):
    return mock.patch.dict(vars(sizes), vars(replace(sizes, **others)))
