"""The progress bar, as a terminal shows it."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

WORK = """
import sys, threading
from fullcount.engine.progress import progress_bar

asked = threading.Semaphore(0)

def completed():
    asked.release()
    return 3

with progress_bar("Reading {a} [b]", 4, completed, lambda: "file 2"):
    with progress_bar("Inner", 1, int):
        print("note: one", file=sys.stderr)
        asked.acquire()
print("done", file=sys.stderr)
"""


def written_to_a_terminal(program):
    screen, terminal = pty.openpty()
    size = "import fcntl, termios; fcntl.ioctl(2, termios.TIOCSWINSZ, bytes([24, 0, 80, *[0] * 5]))"
    subprocess.run([sys.executable, "-c", size + program], stderr=terminal, check=True)
    os.close(terminal)
    written = b""
    with suppress(OSError):  # How Linux says that the other end is closed.
        while block := os.read(screen, 4096):
            written += block
    os.close(screen)
    return written.decode()


def left_on_screen(line):
    shown = ""
    for text in line.split("\r"):
        shown = text + shown[len(text) :]
    return shown.rstrip()


def test_one_bar_shows_progress_and_leaves_only_the_notes_behind():
    written = written_to_a_terminal(WORK)
    assert "Reading {a} [b]: file 2" in written and "75%" in written and "Inner" not in written
    assert [left_on_screen(line) for line in written.split("\n")] == ["note: one", "done", ""]


def test_a_log_file_gets_no_bar():
    program = WORK.replace("asked.acquire()", "")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "note: one\ndone\n"
