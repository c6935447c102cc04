"""The process that runs a cell, in an IPython shell under the kernel's own interpreter."""
