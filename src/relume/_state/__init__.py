"""Live objects to arrays and a tree, and back. Imports torch only if the job already has."""
