"""Galata's in-page helpers, without its usual removal of tokens and XSRF checks."""

from pathlib import Path

from jupyterlab import galata

c = get_config()  # noqa: F821
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.expose_app_in_browser = True
c.LabApp.extension_manager = "readonly"
c.LabApp.extra_labextensions_path = [str(Path(galata.__file__).parent)]
c.LabApp.news_url = None
c.ServerApp.allow_root = True
c.ServerApp.ip = "127.0.0.1"
c.ServerApp.open_browser = False
c.ServerApp.port_retries = 0
