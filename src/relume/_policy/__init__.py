"""When to save, when to leave, what to keep, and what to do about a fault.

`schedule`, `deadline` and `signals` give one rank's opinion, and the ranks' votes make a decision of it. `retention`
and `healing` are pure functions of the records and notes, so every rank and every restart decides alike.
"""
