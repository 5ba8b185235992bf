"""Kills and restarts a user's own script, and compares it with a run that was left alone.

In the drill's process, `runner` orders the launches, `launch` and `supervisor` run one, `compare` and
`causes` judge it, and `report` words the result. In the script's processes, `startup` loads `probe`,
which writes what `checksums`, `variables` and `flow` find to a `trace`.

What a drill that passed has not proved is worked out by `unreached`, with `branches`,
from what `lines` and `milestones` have seen in the script's processes.
"""
