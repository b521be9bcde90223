"""Compiles CUDA C++ with the NVRTC and the headers of NVIDIA's wheels."""

import ctypes as C
from pathlib import Path

import nvidia

HOME = next(Path(path, "cu13") for path in nvidia.__path__ if Path(path, "cu13").is_dir())
# NVRTC has no C library.
HEADERS = {
    "stdint.h": "#pragma once\n#include <cuda/std/cstdint>\n#include <cuda/std/climits>\n"
    + "".join(f"using cuda::std::{u}int{n}_t;" for u in ("", "u") for n in (8, 16, 32, 64)),
    "math.h": "#define INFINITY __int_as_float(0x7f800000)\n#define M_2_SQRTPI 1.1283791670955126\n"
    "#define M_SQRT1_2 0.70710678118654752\n",
    "cmath": "#include <math.h>",
    "cuda.h": "",
}


def compile_to(path, source, *options):
    if path.exists():
        return
    C.CDLL(str(next(HOME.glob("lib/libnvrtc-builtins.so*"))))
    nvrtc, program = C.CDLL(str(next(HOME.glob("lib/libnvrtc.so*")))), C.c_void_p()

    def strings(texts):
        return (C.c_char_p * len(texts))(*(text.encode() for text in texts))

    def read(what):
        size = C.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, C.byref(size))
        text = C.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    headers = len(HEADERS), strings(HEADERS.values()), strings(HEADERS)
    nvrtc.nvrtcCreateProgram(C.byref(program), source.encode(), path.stem.encode(), *headers)
    options += "-arch=compute_89", "-default-device", f"-I{HOME}/include", f"-I{HOME}/include/cccl"
    if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)):
        raise RuntimeError(read("ProgramLog"))
    path.write_text(read("PTX"))
