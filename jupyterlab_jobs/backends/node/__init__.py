"""All the code that runs on the other machine. It uses the standard library alone.

An engine starts the node program (`program`), which runs jobs (`job`) in a home folder (`home`).
On `host`, Slurm and PBS, an `agent` on the login node also drives the `schedulers`.
The service imports the records and formats that both sides share from here.
"""
