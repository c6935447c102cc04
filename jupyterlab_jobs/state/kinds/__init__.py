"""How each kind of object is pickled where the default is not enough. Start in `registry`."""
