"""Yandex DataSphere Jobs. `relay` and `brief` run on its machines, and the rest here."""
