"""The service's side of a store, for payloads that an engine's own channels cannot carry."""

from __future__ import annotations

import os
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from jupyterlab_jobs.model.errors import InputError, StorageError
from jupyterlab_jobs.util.disk import atomic_write

SIGNED_SECONDS = 7 * 86400  # the most that S3 allows
_PARTS = 64


class Store(ABC):
    """Names are `FOLDER/NAME`. Every method blocks."""

    @abstractmethod
    def ages(self, folder: str) -> dict[str, float]: ...

    @abstractmethod
    def put(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def copy(self, source: str, offset: int, size: int, name: str) -> None:
        """Make part of a file a file of its own, if that can be done without uploading it."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file, or a folder with all that it holds."""

    @abstractmethod
    def address(self, name: str, *, to_write: bool = False) -> str:
        """By which a node reaches it."""

    def get(self, name: str) -> bytes | None:
        """A small file, if it is there."""
        with suppress(FileNotFoundError), self.open(name) as file:
            return file.read()
        return None

    def targets(self, folder: str) -> list[str]:
        """Where a node may put each part of a job's results."""
        return [self.address(f"{folder}/{part}", to_write=True) for part in range(_PARTS)]

    def expire(self, folder: str, keep: float) -> dict[str, float]:
        """Remove the files that are older than `keep` seconds, and return the others' ages."""
        ages = self.ages(folder)
        for name in (name for name, age in ages.items() if age > keep):
            self.remove(f"{folder}/{name}")
        return {name: age for name, age in ages.items() if age <= keep}


@contextmanager
def using_store(location: str, environment: Mapping[str, str]) -> Iterator[Store]:
    try:
        yield _S3(location, environment) if location.startswith("s3://") else _Folder(location)
    except (InputError, StorageError):
        raise
    except Exception as error:  # botocore's errors have no common base with those of files
        raise StorageError(f"The store {location} cannot be used: {error}.") from None


class _Folder(Store):
    def __init__(self, location: str) -> None:
        self._root = Path(location)
        self._root.mkdir(exist_ok=True)

    def ages(self, folder: str) -> dict[str, float]:
        return {p.name: time.time() - p.stat().st_mtime for p in (self._root / folder).glob("*")}

    def put(self, name: str, data: bytes) -> None:
        with atomic_write(Path(self.address(name)), mode=0o666) as file:
            file.write(data)

    def open(self, name: str) -> BinaryIO:
        return (self._root / name).open("rb")

    def copy(self, source: str, offset: int, size: int, name: str) -> None:
        if sys.platform == "linux":  # NFS 4.2 then copies on the server.
            with (
                self.open(source) as old,
                atomic_write(Path(self.address(name)), mode=0o666) as new,
            ):
                if os.copy_file_range(old.fileno(), new.fileno(), size, offset) != size:
                    raise OSError(f"{source} could not be copied whole")

    def remove(self, name: str) -> None:
        shutil.rmtree(self._root / name, ignore_errors=True)
        (self._root / name).unlink(missing_ok=True)

    def address(self, name: str, *, to_write: bool = False) -> str:
        if not (folder := (self._root / name).parent).exists():
            folder.mkdir(exist_ok=True)
            shutil.copymode(self._root, folder)  # The nodes may run as another user.
        return str(self._root / name)


class _S3(Store):
    def __init__(self, location: str, environment: Mapping[str, str]) -> None:
        # With no credentials, the SDK would ask a cloud's metadata address for some.
        os.environ["AWS_EC2_METADATA_DISABLED"] = environment.get(
            "AWS_EC2_METADATA_DISABLED", "true"
        )
        try:
            import s3fs
        except ImportError:
            raise InputError("An s3:// store needs s3fs. Run: pip install s3fs") from None
        self._root = location.rstrip("/")
        self._files: Any = s3fs.S3FileSystem(
            key=environment.get("AWS_ACCESS_KEY_ID"),
            secret=environment.get("AWS_SECRET_ACCESS_KEY"),
            token=environment.get("AWS_SESSION_TOKEN"),
            endpoint_url=environment.get("AWS_ENDPOINT_URL_S3")
            or environment.get("AWS_ENDPOINT_URL"),
            profile=environment.get("AWS_PROFILE"),
            client_kwargs={"region_name": environment.get("AWS_DEFAULT_REGION")},
            config_kwargs={"signature_version": "s3v4"},
            use_listings_cache=False,
        )

    def ages(self, folder: str) -> dict[str, float]:
        found = self._files.find(f"{self._root}/{folder}/", detail=True).items()
        return {k.rpartition("/")[2]: time.time() - v["LastModified"].timestamp() for k, v in found}

    def put(self, name: str, data: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{name}", data)

    def open(self, name: str) -> BinaryIO:
        file: BinaryIO = self._files.open(f"{self._root}/{name}", "rb", block_size=16 << 20)
        return file

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):  # In one request, since it may be replaced meanwhile.
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def copy(self, source: str, offset: int, size: int, name: str) -> None:
        """S3 copies a range only as a part of an upload."""
        call, (bucket, key, _) = self._files.call_s3, self._files.split_path(f"{self._root}/{name}")
        upload = {"Bucket": bucket, "Key": key}
        upload["UploadId"] = call("create_multipart_upload", **upload)["UploadId"]
        try:
            copied = call(
                "upload_part_copy",
                **upload,
                PartNumber=1,
                CopySource=f"{self._root.removeprefix('s3://')}/{source}",
                CopySourceRange=f"bytes={offset}-{offset + size - 1}",
            )
            parts = [{"PartNumber": 1, "ETag": copied["CopyPartResult"]["ETag"]}]
            call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
        except Exception:
            call("abort_multipart_upload", **upload)
            raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{name}", recursive=True)

    def address(self, name: str, *, to_write: bool = False) -> str:
        method = "put_object" if to_write else "get_object"
        return str(self._files.url(f"{self._root}/{name}", SIGNED_SECONDS, client_method=method))
