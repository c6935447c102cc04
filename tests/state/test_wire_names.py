"""The table of names by which stored pickles refer to our functions and classes."""

import ast
import contextlib
import inspect
import io
import pickle
import pickletools
from importlib import import_module
from pathlib import Path

import pytest
from support import ROOT

import jupyterlab_jobs
from jupyterlab_jobs import client_lib
from jupyterlab_jobs.state import kinds, wire_names

ERRORS = "jupyterlab_jobs.model.errors"


def our_globals_in(blobs):
    """The module and the name of each global of ours that the pickles in these blobs spell."""
    found = set()
    for data in map(Path.read_bytes, blobs.glob("*/*")):
        file, start = io.BytesIO(data), -1
        # A blob may hold many pickles, and a pickle may hold further ones as bytes.
        while (start := data.find(pickle.PROTO + b"\x05", start + 1)) >= 0:
            file.seek(start)
            values, memo = [None], []
            with contextlib.suppress(ValueError, IndexError):  # It only looked like a pickle.
                for opcode, argument, _ in pickletools.genops(file):
                    if opcode.name == "STACK_GLOBAL":
                        found.add((str(values[-2]), values[-1]))
                    if opcode.name == "MEMOIZE":
                        memo.append(values[-1])
                    elif opcode.name != "FRAME":
                        values.append(memo[argument] if "BINGET" in opcode.name else argument)
    return {pair for pair in found if pair[0].startswith("jupyterlab_jobs")}


def test_the_table_has_all_that_the_first_release_stored():
    stored = our_globals_in(ROOT / "tests" / "homes" / "format-1-variables" / "blobs")
    listed = {row.format_1 for row in wire_names.WIRE_NAMES}
    assert {pair for pair in stored if pair[0] != ERRORS} == listed - {None}


def test_each_row_names_one_thing_and_is_found_from_it():
    for row in wire_names.WIRE_NAMES:
        definition = wire_names.from_wire_name(row.name)
        assert wire_names.reduce_name(definition) == (wire_names.from_wire_name, (row.name,))


def test_stored_arguments_and_fields_keep_their_order_and_names():
    """A line may gain parameters with defaults. Any other change to one breaks stored jobs."""

    def line(row):
        definition = wire_names.from_wire_name(row.name)
        is_error = inspect.isclass(definition) and issubclass(definition, BaseException)
        parameters = () if is_error else inspect.signature(definition).parameters.values()
        spelled = (each.name + "?" * (each.default is not each.empty) for each in parameters)
        return " ".join([row.name.decode(), *spelled])

    records = (b"Adapter", b"Trial", b"Trials", b"JobFile", b"Notebook")
    rows = [
        row for row in wire_names.WIRE_NAMES if ".state." in row.current[0] or row.name in records
    ]
    pinned = set(Path(__file__).with_name("wire_format.txt").read_text().splitlines())
    present = set(map(line, rows))
    assert not pinned - present, "Stored jobs depend on these lines of wire_format.txt."
    assert not present - pinned, "Add these lines to wire_format.txt."


def parts_of_reductions(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Tuple(parts) | ast.Call(ast.Name("with_state" | "DeferredCall"), parts):
                yield from parts


def test_every_function_in_a_reduction_has_a_row():
    """Also those of libraries that no test imports."""
    checked = 0
    for path in Path(kinds.__file__).parent.glob("[!_]*.py"):
        module = import_module(f"{kinds.__name__}.{path.stem}")
        for part in parts_of_reductions(ast.parse(path.read_text())):
            value = vars(module).get(getattr(part, "id", None))
            if inspect.isfunction(value) and value.__module__.startswith("jupyterlab_jobs."):
                assert wire_names.reduce_name(value)
                checked += 1
    assert checked > 50


def test_the_whole_public_api_has_rows():
    for package in (jupyterlab_jobs, client_lib):
        for value in filter(callable, (getattr(package, name) for name in package.__all__)):
            assert value.__module__ == ERRORS or wire_names.reduce_name(value), value


def test_new_pickles_spell_no_other_name_of_ours(notebook):
    notebook.run("from jupyterlab_jobs import report\nclass Part: pass\npart = Part()")
    notebook.remote("part.report = report; again = lambda: part")
    assert our_globals_in(notebook.root / "blobs") == {
        ("jupyterlab_jobs.state.wire_names", "from_wire_name")
    }


def test_a_name_without_a_row_is_never_written(notebook):
    notebook.run("from jupyterlab_jobs.state.codec.rows import pack")
    ((problem, _),) = notebook.send("pack").problems
    assert "rows.pack has no row" in problem


def test_a_name_of_a_later_release_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="needs a newer release"):
        wire_names.from_wire_name(b"later.make")
