"""Builds the C++ that tests load."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def load_library(files, *flags):
    """`files` maps names to texts, and main.cc is compiled. It can include headers from here."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-w", *flags]
        command += [f"-I{Path(__file__).parent}", "main.cc", "-o", "main.so"]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "main.so")))
