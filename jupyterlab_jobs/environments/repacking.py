"""Makes a wheel again from a package that was installed from a folder, a file or git."""

from __future__ import annotations

import csv
import io
import re
import zipfile

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.installed import Distribution
from jupyterlab_jobs.model.software import Wheel

_PURE = "py3-none-any"
_FROM_THE_INSTALLER = re.compile(
    r"\.\./.*|.*\.pyc|[^/]*\.dist-info/(RECORD|INSTALLER|REQUESTED|(direct_url|uv_\w+)\.json)"
)


def is_pure(distribution: Distribution) -> bool:
    return _tag(distribution) == _PURE


def repack(distribution: Distribution, store: BlobStore, *, has_travelled: bool) -> Wheel:
    """The same files give the same bytes, so the environment is not built again.

    An editable install whose source `has_travelled` as the user's own needs only its metadata.
    """
    stem = f"{distribution.name.replace('-', '_')}-{distribution.version}"
    if distribution.source_folders:
        tag, info, files = _PURE, f"{stem}.dist-info", _metadata_alone(distribution)
        files = {f"{info}/{name}": data for name, data in files.items()}
        sources = {} if has_travelled else distribution.source_files()
        files |= {name: file.read_bytes() for name, file in sources.items()}
        runnable = set()
    else:
        tag, info, site = _tag(distribution), distribution.info.name, distribution.info.parent
        listed = (row[0] for row in csv.reader(distribution.record.splitlines()) if row)
        names = [n for n in listed if not _FROM_THE_INSTALLER.fullmatch(n) and (site / n).is_file()]
        files = {name: (site / name).read_bytes() for name in names}
        runnable = {name for name in names if (site / name).stat().st_mode & 0o100}
    record = io.StringIO()
    csv.writer(record).writerows([name, "", ""] for name in (*sorted(files), f"{info}/RECORD"))
    files[f"{info}/RECORD"] = record.getvalue().encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name in runnable else 0o100644) << 16
            archive.writestr(entry, data)
    return Wheel(f"{stem}-{tag}.whl", store.put(packed.getbuffer()))


def _tag(distribution: Distribution) -> str:
    tags = re.findall(r"(?m)^Tag: (\S+)", distribution.text("WHEEL"))
    return _PURE if not tags or tags[0].endswith("-none-any") else str(tags[0])


def _metadata_alone(distribution: Distribution) -> dict[str, bytes]:
    extras = re.findall(r'extra == "([^"]+)"', " ".join(map(str, distribution.requirements)))
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {distribution.name}",
        f"Version: {distribution.version}",
        *(f"Provides-Extra: {extra}" for extra in sorted(set(extras))),
        *(f"Requires-Dist: {requirement}" for requirement in distribution.requirements),
    ]
    return {
        "METADATA": "\n".join([*lines, ""]).encode(),
        "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {_PURE}\n".encode(),
        "entry_points.txt": distribution.text("entry_points.txt").encode(),
    }
