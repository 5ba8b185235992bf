"""Between checkpoints and other formats: import, export and diff.

`leaves` lists a checkpoint's values, and streams its arrays through a small window. `diff` compares two such streams.
`export` turns the values into `datasets`, and writes them as safetensors, or through `hdf5` or `npz`. None of these
needs torch. `importers` goes the other way.
"""
