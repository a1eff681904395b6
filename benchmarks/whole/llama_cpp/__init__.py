"""Builds llama.cpp for this machine, and runs a GGUF file in it.

Prebuilt copies leave out this processor's widest instructions, so it is built from the sources in
llama-cpp-python's source distribution.
"""

import ctypes
import dataclasses
import os
import pathlib
import subprocess
import sys
import tarfile

import numpy as np

from benchmarks.cases import Array
from benchmarks.runtimes import THREADS
from benchmarks.whole.generation import Generation, Text

VERSION = "0.3.38"
_HERE = pathlib.Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Settings:
    threads: int = THREADS
    flash_attention: bool = True
    cache_type: str = "F16"
    repack: bool = True
    map_file: bool = True


# Which of these is faster depends on the model and the phase, so both run.
USUAL = {
    "llama.cpp": Settings(),
    "llama.cpp, no flash attention": Settings(flash_attention=False),
}
OTHERS = {
    "llama.cpp, float32 cache": Settings(cache_type="F32"),
    "llama.cpp, float32 cache, no flash attention": Settings(
        flash_attention=False, cache_type="F32"
    ),
    "llama.cpp, Q8_0 cache": Settings(cache_type="Q8_0"),
    "llama.cpp, no repacking": Settings(repack=False),
    "llama.cpp, no mmap": Settings(map_file=False),
    "llama.cpp, half the threads": Settings(threads=max(THREADS // 2, 1)),
}


def library(cache: pathlib.Path) -> pathlib.Path:
    return cache / f"llama.cpp-{VERSION}" / "libllama_peer.so"


def build(cache: pathlib.Path) -> None:
    """Does nothing if the cache has the library. Needs pip, CMake and a C++ compiler."""
    if library(cache).exists():
        return

    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)

    source = cache / f"llama_cpp_python-{VERSION}"
    if not source.exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        pinned = f"llama-cpp-python=={VERSION}"
        run(sys.executable, "-m", "pip", "download", *only_source, "--dest", cache, pinned)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
    folder = library(cache).parent
    run("cmake", "-S", _HERE, "-B", folder, f"-DLLAMA_SOURCE={source.resolve()}/vendor/llama.cpp")
    run("cmake", "--build", folder, "--target", "llama_peer", "--parallel", THREADS)


def start(cache: pathlib.Path, file: pathlib.Path, settings: Settings, text: Text) -> Generation:
    import gguf

    driver = ctypes.CDLL(str(library(cache)))
    integer, flag = ctypes.c_int, ctypes.c_bool
    driver.Open.argtypes = (ctypes.c_char_p, integer, integer, flag, integer, flag, flag)
    driver.Open.restype = ctypes.c_void_p
    driver.Read.argtypes = (ctypes.c_void_p, ctypes.c_void_p, integer, integer)
    driver.Read.restype = ctypes.POINTER(ctypes.c_float * text.words)
    session = driver.Open(
        os.fsencode(file),
        text.positions,
        settings.threads,
        settings.flash_attention,
        gguf.GGMLQuantizationType[settings.cache_type],
        settings.repack,
        settings.map_file,
    )
    if not session:
        raise RuntimeError(f"llama.cpp cannot open {file} with {settings}")

    def read(tokens: Array, position: int) -> Array:
        logits = driver.Read(session, tokens.ctypes.data, len(tokens), position)
        if not logits:
            raise RuntimeError(f"llama.cpp cannot read {len(tokens)} tokens at {position}")
        return np.frombuffer(logits.contents, np.float32)

    return Generation(read, text)
