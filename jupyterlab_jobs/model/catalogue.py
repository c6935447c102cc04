"""The built-in instance names: Yandex DataSphere's, as sizes that any backend can give."""

from jupyterlab_jobs.model.job import Resources

_GIB = 1 << 30

BUILT_IN = {
    name: Resources(cpus, memory * _GIB, gpus)
    for name, cpus, memory, gpus in (
        ("c1.4", 4, 32, 0),
        ("c1.8", 8, 64, 0),
        ("c1.32", 32, 256, 0),
        ("c1.80", 80, 640, 0),
        ("g1.1", 8, 48, 1),
        ("g1.2", 16, 96, 2),
        ("g1.4", 32, 192, 4),
        ("g2.1", 28, 119, 1),
        ("g2.2", 56, 238, 2),
        ("g2.4", 112, 476, 4),
        ("g2.8", 224, 952, 8),
        ("gt4.1", 4, 16, 1),
        ("gt4i.1", 8, 32, 1),
    )
}
