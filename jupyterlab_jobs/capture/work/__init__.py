"""One module for each kind of work: a cell, a command, a notebook, a JupyterLab, a build."""
