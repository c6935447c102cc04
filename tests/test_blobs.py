import os

import pytest

from jupyterlab_jobs.blobs import CHUNK_SIZE, BlobStore, digest_of
from jupyterlab_jobs.blobs.trees import read_tree
from jupyterlab_jobs.model.errors import StorageError


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path)


@pytest.mark.parametrize("size", [0, 1, CHUNK_SIZE, CHUNK_SIZE + 1])
def test_bytes_come_back_and_a_file_has_the_same_name(store, tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "file").write_bytes(data)
    ref = store.put(data)
    assert store.read(ref) == data
    assert store.put_file(tmp_path / "file") == ref


def test_a_small_change_stores_one_chunk_more(store):
    data = bytearray(os.urandom(3 * CHUNK_SIZE))
    before = set(store.chunks(store.put(data)))
    data[CHUNK_SIZE] ^= 1
    assert len(set(store.chunks(store.put(data))) - before) == 1


def test_a_documents_closure_holds_all_that_it_needs(store):
    long = store.put(os.urandom(CHUNK_SIZE + 1))
    inner = store.put_document({"data": long}, [long])
    outer = store.put_document([inner], [inner])
    assert set(store.closure([outer])) == {outer, inner, long, *store.chunks(long)}


def test_chunks_of_either_algorithm_are_read(store):
    ref = store.put_chunk(b"abc", like="sha256")
    assert ref == "sha256-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert store.read(ref) == b"abc"


def test_a_dry_store_writes_nothing(tmp_path):
    assert BlobStore(tmp_path, dry=True).put(b"abc") == digest_of(b"abc")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["/a/../../b", "a", "//a"])
def test_a_tree_cannot_name_a_path_that_climbs(store, path):
    with pytest.raises(StorageError, match="plain absolute path"):
        read_tree(store, store.put_document({path: {"kind": "folder"}}, []))
