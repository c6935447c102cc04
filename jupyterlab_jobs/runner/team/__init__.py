"""A job of several processes: a captain in its runner, and a worker on each node."""
