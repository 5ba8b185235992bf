"""The code for each kind of value, with a module for each library.

Such a module has a `LIBRARY`, which the registry loads once the program has imported that library. Its handlers are
asked in the order in which it lists them, and a later library's before an earlier one's.
"""
