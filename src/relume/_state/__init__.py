"""From a program's objects to trees and arrays, and back.

The `registry` has a handler for each kind of value. Four walks use it: `walk` looks at live objects, `capture` turns
them into nodes, `decode` makes new values from nodes, and `restore_plan` binds nodes to live objects. None of them
moves an array's bytes: they describe memory, which the engine then writes out or fills. A plan changes nothing until
every rank's plan fits. `paths` is the one language in which options name values.
"""
