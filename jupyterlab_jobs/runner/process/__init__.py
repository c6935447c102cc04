"""Tools for a job's processes: finding and killing them, reading their pipes, measuring them."""
