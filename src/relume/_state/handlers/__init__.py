"""One handler for each kind of value. `registry` finds them."""
