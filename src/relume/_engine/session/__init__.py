"""A job from its start to its end: its calls, when it saves, and the care of its folder."""
