"""Runs other people's kernels on two drivers, and compares what they wrote.

`build` needs g++ and the packages below, and `run` only NumPy. With the source of the crate
`candle-kernels` in $CANDLE:

    pip install numpy triton nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
    pip install 'nvidia-cuda-cccl==13.0.*' 'nvidia-cuda-crt==13.0.*'
    cargo build --release -p custrata-sim-dylib
    python compare.py build "$CANDLE/src" jobs
    python compare.py run target/release/libcustrata_sim_dylib.so jobs ours
    python compare.py run libcuda.so.1 jobs theirs   # on a GPU
    python compare.py check jobs ours theirs
"""

import ctypes as C
import json
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

BYTES = 1 << 14
# Allowed difference, as a share of the largest finite value in the buffer.
TOLERANCE = {"f64": 1e-13, "f32": 1e-5, "f16": 2e-3, "bf16": 1.6e-2}
INTEGERS = {"u8": "u1", "i8": "i1", "i16": "i2", "u32": "u4", "i32": "i4", "i64": "i8", "u64": "u8"}
DTYPES = INTEGERS | {"f16": "f2", "f32": "f4", "f64": "f8", "bf16": "u2", "f8": "u1", "bytes": "u1"}


def encode(kind, values):
    if kind == "bf16":
        return (np.asarray(values, "f4").view("u4") >> 16).astype("u2").tobytes()
    return np.asarray(values).astype(DTYPES[kind]).tobytes()


def decode(kind, data):
    values = np.frombuffer(data, DTYPES[kind])
    return (values.astype("u4") << 16).view("f4") if kind == "bf16" else values


def contents(argument, seed):
    """The bytes of a buffer: its given values, or else seeded ones."""
    kind, random = argument["type"], np.random.RandomState(seed)
    count = argument.get("bytes", BYTES) // np.dtype(DTYPES[kind]).itemsize
    if "values" in argument:
        return encode(kind, argument["values"])
    if kind in TOLERANCE:
        return encode(kind, random.uniform(-3, 3, count))
    if kind in ("bytes", "f8"):
        # Any scale in a quantized block is then an ordinary number.
        return encode(kind, random.randint(0, 256, count) & np.resize([255, 0x9F], count) | 0x20)
    return encode(kind, random.randint(argument.get("least", 1), argument.get("below", 9), count))


def launch(cuda, module, job):
    def call(name, *arguments):
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} gave status {status}")

    function, values, buffers = C.c_void_p(), [], []
    call("cuModuleGetFunction", C.byref(function), module, job["name"].encode())
    for index, argument in enumerate(job["arguments"]):
        if "value" in argument:
            values.append(C.create_string_buffer(encode(argument["type"], [argument["value"]])))
            continue
        data, address = contents(argument, zlib.crc32(job["name"].encode()) ^ index), C.c_uint64()
        call("cuMemAlloc_v2", C.byref(address), C.c_size_t(len(data)))
        call("cuMemcpyHtoD_v2", address, data, C.c_size_t(len(data)))
        values.append(address)
        buffers.append((argument, address, len(data)))
    pointers = (C.c_void_p * len(values))(*map(C.addressof, values))
    call(
        "cuLaunchKernel", function, *job["grid"], *job["block"], job["shared"], None, pointers, None
    )
    call("cuCtxSynchronize")
    written = []
    for argument, address, size in buffers:
        if argument.get("written"):
            data = C.create_string_buffer(size)
            call("cuMemcpyDtoH_v2", data, address, C.c_size_t(size))
            written.append((argument["type"], data.raw))
        call("cuMemFree_v2", address)
    return written


def work(library, folder, answers):
    """Goes on from the last answer until a kernel fails, as a fault lasts for the process."""
    cuda, context, modules = C.CDLL(library), C.c_void_p(), {}
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(C.byref(context), 0)
    assert not cuda.cuCtxSetCurrent(context)
    done = pickle.loads(Path(answers).read_bytes())
    for job in jobs(folder)[len(done) :]:
        module = modules.setdefault(job["module"], C.c_void_p())
        if not module:
            cuda.cuModuleLoadData(C.byref(module), Path(folder, job["module"]).read_bytes())
        try:
            done.append(launch(cuda, module, job))
        except RuntimeError as error:
            done.append(str(error))
            print(job["name"], error, file=sys.stderr)
            break
    Path(answers).write_bytes(pickle.dumps(done))


def jobs(folder):
    return json.loads(Path(folder, "jobs.json").read_text())


def run(library, folder, answers):
    Path(answers).write_bytes(pickle.dumps([]))
    while len(pickle.loads(Path(answers).read_bytes())) < len(jobs(folder)):
        subprocess.run([sys.executable, __file__, "work", library, folder, answers], check=True)


def is_close(kind, ours, theirs):
    if kind not in TOLERANCE:
        return ours == theirs
    ours, theirs = decode(kind, ours).astype("f8"), decode(kind, theirs).astype("f8")
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=TOLERANCE[kind] * largest, equal_nan=True)


def check(folder, *answers):
    counts = {}
    both = [pickle.loads(Path(path).read_bytes()) for path in answers]
    for job, ours, theirs in zip(jobs(folder), *both, strict=True):
        if isinstance(ours, str) or isinstance(theirs, str):
            verdict = "failed"
        elif ours == theirs:
            verdict = "identical"
        elif all(is_close(kind, a, b) for (kind, a), (_, b) in zip(ours, theirs, strict=True)):
            verdict = "within tolerance"
        else:
            verdict = "different"
        if verdict != "identical":
            print(f"{job['name']}: {verdict}")
        key = job["module"].split("-")[0], verdict
        counts[key] = counts.get(key, 0) + 1
    for (source, verdict), count in sorted(counts.items()):
        print(source, verdict, count)


def build(source, folder):
    import candle
    import maths
    import triton_kernels

    Path(folder).mkdir(parents=True, exist_ok=True)
    found = candle.jobs(Path(source), Path(folder))
    found += maths.jobs(Path(folder)) + triton_kernels.jobs(Path(folder))
    Path(folder, "jobs.json").write_text(json.dumps(found))


if __name__ == "__main__":
    commands = {"build": build, "run": run, "work": work, "check": check}
    commands[sys.argv[1]](*sys.argv[2:])
