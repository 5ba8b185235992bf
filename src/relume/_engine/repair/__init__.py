"""Redundancy: writing it, checking it, and rebuilding from it."""
