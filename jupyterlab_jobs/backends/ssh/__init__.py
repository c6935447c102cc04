"""The `host`, `slurm` and `pbs` backends, which talk to an agent over `ssh` or a local shell."""
