"""torch's values: tensors, modules, optimizers and what wraps them.

`kinds` lists the handlers. A module is saved under names that no wrapper changes (`views`), and an optimizer's state
by those names, so both load on another layout. `steps` and `spent` watch optimizers, to tell which gradients are
state. Libraries on top of torch, such as DeepSpeed, are known by name and never imported.
"""
