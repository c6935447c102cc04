"""How each kind of object is taken apart and put together, where pickle's own way is not enough."""
