"""Runs a whole notebook in a kernel of this Python, and keeps the executed copy on disk.

This file's text becomes the job's command.
"""

# mypy: allow-untyped-calls
# ruff: noqa: E402

from __future__ import annotations

import ast
import asyncio
import json
import os
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# jsonschema would spend two seconds on importing this, for a format that no notebook has.
sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]

import nbformat
import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

_INJECTED = "injected-parameters"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_SAVE_SECONDS = 1.0
_REDRAW_SECONDS = 5.0
_EXIT_SECONDS = 120  # for the kernel's threads and exit handlers, which may still be writing
_LOG_TAIL_BYTES = 2000
# ipykernel 7 hangs at its exit if it closes its output before its control thread has ended.
_EXIT_IN_ORDER = "__import__('atexit').register(get_ipython().kernel.control_thread.join, 5)"
# IPython's own `exit` and `quit` take no exit code, and let the cell run on.
_EXIT_AS_A_SCRIPT = """
type(get_ipython().exiter).__call__ = lambda _, code=None, **__: __import__("sys").exit(code)
__import__("warnings").filterwarnings("ignore", "To exit: use")"""
_MASK = "********"
_NO_TEXT = ("output_type", "image/png", "image/jpeg", "image/gif", "application/pdf")


def log_line(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def report_progress(share: float) -> None:
    with suppress(KeyError, OSError), Path(os.environ["JUPYTERLAB_JOBS_METRICS"]).open("a") as file:
        file.write(json.dumps({"progress": share}) + "\n")


def parameters_of(plan: dict[str, Any]) -> dict[str, str]:
    """Return the code of each parameter's value. A sweep's trial overrides some."""
    return {**plan["parameters"], **json.loads(os.environ.get("JUPYTERLAB_JOBS_PARAMETERS", "{}"))}


def source_of(parameters: dict[str, str]) -> str:
    return "\n".join(["# Parameters", *(f"{name} = {code}" for name, code in parameters.items())])


def prepare_notebook(plan: dict[str, Any]) -> Any:
    """Load the notebook, inject the parameters, and clear the outputs of earlier runs."""
    text = Path(plan["notebook"]).read_bytes()
    notebook = nbformat.v4.to_notebook(json.loads(text))
    if plan["parameters"]:
        source = source_of(parameters_of(plan))
        injected = nbformat.v4.new_code_cell(source, metadata={"tags": [_INJECTED]})
        if notebook.get("nbformat_minor", 0) < 5:
            del injected["id"]
        notebook.cells.insert(plan["after"] + 1, injected)
        notebook.cells = [c for c in notebook.cells if c is injected or _INJECTED not in _tags(c)]
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
            cell.metadata.pop("execution", None)
    return notebook


def _tags(cell: Any) -> list[str]:
    return list(cell.setdefault("metadata", nbformat.NotebookNode()).get("tags", []))


def _add_error(cell: Any, name: str, what: str) -> None:
    error = {"ename": name, "evalue": what, "traceback": [f"{name}: {what}"]}
    cell.outputs.append(nbformat.v4.new_output("error", **error))


def _forms(secret: str) -> tuple[str, str]:
    return secret, repr(secret)[1:-1]


def _pattern(secret: str) -> str:
    """Match a secret as the runner's log does: a short one only as a whole word."""
    return re.escape(secret) if len(secret) > 5 else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"


class NotebookRunner(NotebookClient):
    """Executes the cells, printing their output and saving the notebook as it goes."""

    def __init__(self, plan: dict[str, Any], sockets: str) -> None:
        # With no kernels to choose from, the manager starts one of this very Python.
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=f"{sockets}/kernel",
            connection_file=f"{sockets}/kernel.json",
            shutdown_wait_time=2 * _EXIT_SECONDS,  # It sends SIGTERM at half time.
        )
        super().__init__(prepare_notebook(plan), manager, startup_timeout=600, iopub_timeout=60)
        self._plan = plan
        self._is_saved = False
        self._redrawn_at = 0.0
        self._stopped_by = 0
        self._exit: str | None = None  # what a cell gave to `exit`
        secrets = {form for name in plan["secrets"] for form in _forms(os.environ.get(name, ""))}
        self._secrets = "|".join(map(_pattern, sorted(secrets - {""}, key=len, reverse=True)))
        self.on_cell_execute = self._before_sending
        self.on_cell_complete = self._after_sending

    async def run(self, log: IO[bytes]) -> int:
        """Run the notebook, and return the exit code."""
        saving = asyncio.create_task(self._keep_saving())
        self._save()
        # The kernel forwards what its children print, so its own streams would only repeat it.
        start = {"cwd": str(Path(self._plan["notebook"]).parent), "stdout": log, "stderr": log}
        # ipykernel turns that forwarding off under pytest.
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        try:
            async with self.async_setup_kernel(cleanup_kc=True, env=env, **start):
                for number in (signal.SIGTERM, signal.SIGINT):
                    asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
                await self._evaluate(f"{_EXIT_AS_A_SCRIPT}\n{_EXIT_IN_ORDER}")
                code = await self._run_cells(log)
                self._save()
                ended = time.monotonic()
        finally:
            saving.cancel()
        if time.monotonic() - ended >= _EXIT_SECONDS:
            log_line(
                "Threads that the notebook left running were ended with the job. Join them in it."
            )
        return code

    async def _evaluate(self, code: str, **expressions: str) -> Any:
        """Run our own code in the kernel, and return its replies for `expressions`."""
        assert self.kc
        request = self.kc.execute(
            code, silent=True, stop_on_error=False, user_expressions=expressions
        )
        # ipykernel 7.0 to 7.3 can miss a request that comes while it is replying.
        reply = await self.async_wait_for_reply(request)
        return reply and reply["content"].get("user_expressions")

    async def _run_cells(self, log: IO[bytes]) -> int:
        for index, cell in enumerate(self.nb.cells):
            if self._stopped_by:
                return 128 + self._stopped_by
            try:
                if _INJECTED in _tags(cell) and not await self._type_parameters(cell):
                    return 1
                await self.async_execute_cell(cell, index, self.code_cells_executed + 1)
            except CellExecutionError as error:
                if error.ename != "SystemExit":
                    log_line(f"Cell {index + 1} failed: {error.ename}: {error.evalue}")
                    return 1
                return self._report_exit(error.evalue, index)
            except DeadKernelError:
                return self._report_death(cell, index, log)
            # %%capture, %run and an Output widget show an exit, and then let the cell succeed.
            if self._exit is not None and "raises-exception" not in _tags(cell):
                return self._report_exit(self._exit, index)
            self._exit = None
            report_progress((index + 1) / len(self.nb.cells))
        return 0

    async def _type_parameters(self, cell: Any) -> bool:
        """Convert the parameters to the types of their defaults, which have just been computed."""
        if not (untyped := self._plan["untyped"]):
            return True
        codes = parameters_of(self._plan)
        request = json.dumps({name: {**untyped[name], "code": codes[name]} for name in untyped})
        call = f"own['codes_in_kernel']({request!r}, get_ipython().user_ns)"
        question = f"(lambda own: exec({self._plan['typing']!r}, own) or {call})({{}})"
        reply = (await self._evaluate("", answer=question))["answer"]
        if reply["status"] == "ok":
            answer = json.loads(ast.literal_eval(reply["data"]["text/plain"]))
        else:
            answer = {"codes": {}, "errors": [f"The parameters cannot be set: {reply['evalue']}"]}
        cell.source = source_of(codes | answer["codes"])
        for notice in answer.get("notices", ()):
            log_line(notice)
        for error in answer["errors"]:
            _add_error(cell, "ParameterError", error)
            log_line(error)
        return not answer["errors"]

    def _report_exit(self, given: str, index: int) -> int:
        if given not in ("", "0", "None", "False"):
            log_line(f"Cell {index + 1} failed: SystemExit: {given}")
            return int(given) if given.isdecimal() and 0 < int(given) < 126 else 1
        log_line(f"Cell {index + 1} of {len(self.nb.cells)} ended the notebook with exit code 0.")
        return 0

    def _report_death(self, cell: Any, index: int, log: IO[bytes]) -> int:
        process = getattr(self.km and self.km.provisioner, "process", None)
        code = int(getattr(process, "returncode", None) or 0)
        how = f"of signal {-code}" if code < 0 else f"with code {code}"
        name, what = ("Stopped", "the job was stopped") if self._stopped_by else ("KernelDied", "")
        what = what or f"the kernel died {how}"
        _add_error(cell, name, what)
        if not self._stopped_by:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            sys.stderr.write(log.read().decode(errors="replace"))
        log_line(f"Cell {index + 1} did not finish: {what}.")
        return 128 - code if code < 0 else code or 1

    def _stop(self, number: int) -> None:
        """Note a stop signal and save. The kernel got it too, and may be using its grace period."""
        self._stopped_by = number
        self._save()

    def _before_sending(self, cell: Any, cell_index: int) -> None:
        title = next(line for line in cell.source.splitlines() if line.strip())
        log_line(f"Cell {cell_index + 1}/{len(self.nb.cells)}: {self._masked(title)[:70]}")
        self._source = cell.source
        for pattern, replacement in self._plan["rewrites"].items():
            cell.source = re.sub(pattern, replacement, cell.source)

    def _after_sending(self, cell: Any, **_: Any) -> None:
        cell.source = self._source

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        self._is_saved = False
        self._show(msg["msg_type"], msg["content"])
        if msg["msg_type"] == "error" and msg["content"]["ename"] == "SystemExit":
            self._exit = msg["content"]["evalue"]
        output = super().process_message(msg, cell, cell_index)
        # For an Output widget, that call sent to the kernel without asyncio knowing. A send uses
        # up ZeroMQ's one signal that the cell's reply has come, so make asyncio check again.
        assert self.kc
        self.kc.shell_channel.socket.get(zmq.EVENTS)
        # A progress bar would otherwise leave an output for each step.
        last = cell.outputs[-2:]
        is_stream = output and output.output_type == "stream"
        if is_stream and len(last) == 2 and last[0].get("name") == last[1].name:
            last[0].text += cell.outputs.pop().text
        return output

    def _show(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            stream = sys.stderr if content["name"] == "stderr" else sys.stdout
            print(content["text"], end="", file=stream, flush=True)
        elif kind in ("display_data", "execute_result"):
            print(content["data"].get("text/plain", f"<{', '.join(content['data'])}>"), flush=True)
        elif kind == "error":
            log_line(_COLOURS.sub("", "\n".join(content["traceback"])))
        elif kind in ("update_display_data", "comm_msg") and time.monotonic() > self._redrawn_at:
            # A progress bar that is a widget is a sign of life too.
            data = content["data"]
            text = str(data.get("text/plain") or data.get("state", {}).get("value", ""))
            self._redrawn_at = time.monotonic() + _REDRAW_SECONDS
            log_line(f"A display was updated. {self._masked(text)[:200]}".strip())

    async def _keep_saving(self) -> None:
        """Save regularly, so that even SIGKILL loses little. A large notebook saves less often."""
        pause = _SAVE_SECONDS
        while True:
            await asyncio.sleep(pause)
            if not self._is_saved:
                began = time.monotonic()
                with suppress(OSError):  # A disk that is full for a while must not end the work.
                    self._save()
                pause = max(_SAVE_SECONDS, 20 * (time.monotonic() - began))

    def _save(self) -> None:
        self.set_widgets_metadata()
        path = Path(self._plan["executed"])
        draft = path.with_name(f".{path.name}.part")
        text = nbformat.v4.writes(self._without_secrets() if self._secrets else self.nb)
        draft.write_text(f"{text}\n", encoding="utf-8", errors="replace")
        draft.replace(path)
        self._is_saved = True

    def _without_secrets(self) -> Any:
        """Return a copy with secrets masked in what this run added. The user's cells are kept."""
        copy = nbformat.from_dict(self.nb)
        if widgets := copy.metadata.get("widgets"):
            copy.metadata.widgets = self._masked(widgets)
        for cell in copy.cells:
            for key in cell.keys() & {"outputs", *["source"] * (_INJECTED in _tags(cell))}:
                cell[key] = nbformat.from_dict(self._masked(cell[key]))
        return copy

    def _masked(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._masked, value))
        if isinstance(value, dict):
            return {k: v if k.startswith(_NO_TEXT) else self._masked(v) for k, v in value.items()}
        is_text = self._secrets and isinstance(value, str)
        return re.sub(self._secrets, _MASK, value) if is_text else value


def main() -> int:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    short = "/tmp" if os.access("/tmp", os.W_OK) else None  # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir=short) as sockets, tempfile.TemporaryFile() as log:
        return asyncio.run(NotebookRunner(json.loads(sys.argv[1]), sockets).run(log))


if __name__ == "__main__":
    sys.exit(main())
