"""Jobs with several processes: a coordinator in the runner, and a worker on each node.

Each worker runs a launcher, such as torchrun, which starts its ranks. A guest is a worker with no
ranks, which only prepares its node for the job's Ray tasks.
"""
