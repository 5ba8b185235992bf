"""Runs `relume ls` and `relume verify` in turn, in one process so that they come fast, and prints each answer."""

import json
import sys

from tests.support.command import relume_

for _ in range(int(sys.argv[2])):
    for verb in ("ls", "verify"):
        result = relume_(verb, sys.argv[1], code=None)
        print(json.dumps([verb, result.code, result.out + result.err]))
