"""Noticing a step that never ends, telling which rank has stopped, and ending the job."""
