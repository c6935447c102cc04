"""The Jupyter server extension, through which the browser reaches the job service.

`app` is its entry point. This is not the service itself, which is a process of its own.
"""
