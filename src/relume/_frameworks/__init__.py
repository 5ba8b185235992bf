"""What the ways in from Lightning, Transformers and Accelerate share.

For one training run, each `patches` the methods of its trainer that lie between two steps. There it calls a
`checkpointer`, which saves the trainer's counters with the position of the `loaders` that stand in for the program's.
"""
