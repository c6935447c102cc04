"""Chooses devices again, so that a job has what the notebook would have chosen on its machine.

In the kernel, `tracer` follows the answers to "is there a GPU?" through the user's code, and
`planner` makes a `plan` of them. In the job, `executor` carries the plan out.
"""
