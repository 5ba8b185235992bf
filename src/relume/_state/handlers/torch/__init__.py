"""The part of `_state` that knows torch. Each private torch name that it uses is in one file here."""
