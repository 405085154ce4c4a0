"""Runs train.py and infer.py in a subprocess, which keeps the GUI responsive and can be cancelled."""

import re
import sys
from contextlib import suppress

import psutil
from qtpy.QtCore import QObject, QProcess, QProcessEnvironment, Signal

from jcas_torch.utils.progress import FORCE_PROGRESS_VARIABLE

PROGRESS_BAR_PATTERN = re.compile(r"(.+?): +\d+%\|.*\| *(\d+)/(\d+)")
"""Matches a tqdm progress line, capturing its description, count and total."""


class CommandRunner(QProcess):
    progressed = Signal(str, int, int)
    completed = Signal(str)
    """The success message or the error message."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.entry_point = ""
        """The entry point of the latest command."""
        self._stderr, self._cancelled, self._success_message = b"", False, ""
        environment = QProcessEnvironment.systemEnvironment()
        environment.insert(FORCE_PROGRESS_VARIABLE, "1")
        environment.insert("PYTHONIOENCODING", "utf-8")
        self.setProcessEnvironment(environment)
        self.setStandardOutputFile(QProcess.nullDevice())
        self.readyReadStandardError.connect(self._read_stderr)
        self.finished.connect(self._handle_exit)
        self.errorOccurred.connect(self._handle_process_error)

    @property
    def is_running(self) -> bool:
        return self.state() != QProcess.ProcessState.NotRunning

    def start_command(self, entry_point: str, settings: list[str], success_message: str) -> None:
        """Call the function `entry_point` of cli/main.py, with `settings` as its command line."""
        self._stderr, self._cancelled = b"", False
        self.entry_point, self._success_message = entry_point, success_message
        script = f"from jcas_torch.cli.main import {entry_point}; {entry_point}()"
        self.start(sys.executable, ["-c", script, *settings])

    def cancel_command(self) -> None:
        """Kill the command and its workers. This is safe, since it writes atomically and can resume."""
        self._cancelled = True
        if self.waitForStarted():
            kill_process_tree(self.processId())

    def _decode_lines(self, output: bytes) -> list[str]:
        text = re.sub(r"\x1b\[A", "", output.decode(errors="replace"))
        return [line.rstrip() for line in text.splitlines() if line.strip()]

    def _read_stderr(self) -> None:
        self._stderr += (chunk := bytes(self.readAllStandardError().data()))
        if progress_matches := list(filter(None, map(PROGRESS_BAR_PATTERN.match, self._decode_lines(chunk)))):
            text, done, total = progress_matches[-1].groups()
            self.progressed.emit(text, int(done), int(total))

    def _handle_exit(self, exit_code: int, exit_status: QProcess.ExitStatus) -> None:
        lines = [line for line in self._decode_lines(self._stderr) if not PROGRESS_BAR_PATTERN.match(line)]
        if exit_status == QProcess.ExitStatus.NormalExit and not exit_code:
            self.completed.emit(self._success_message)
        elif self._cancelled:
            self.completed.emit("Cancelled.")
        elif exit_status == QProcess.ExitStatus.CrashExit or not lines:
            self.completed.emit("The process was killed, possibly for lack of memory.")
        else:
            error_index = next((index for index, line in enumerate(lines) if line.startswith("error: ")), -1)
            self.completed.emit("\n".join(lines[error_index:][:10]).removeprefix("error: "))

    def _handle_process_error(self, error: QProcess.ProcessError) -> None:
        if error == QProcess.ProcessError.FailedToStart:
            self.completed.emit(f"{sys.executable}: {self.errorString()}")


def kill_process_tree(pid: int) -> None:
    """Kill process `pid` and its descendants. A busy worker would not detect its parent's exit."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()  # It must not start a child after the children are listed.
        for child in process.children():
            kill_process_tree(child.pid)
        process.kill()
