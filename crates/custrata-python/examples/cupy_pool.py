"""CuPy and stored objects share 256 MiB: the objects spill when CuPy needs the room."""

import cupy

import custrata
import custrata.cupy

gpu = custrata.Runtime(device_pool_limit="256MiB")
custrata.cupy.install(runtime=gpu)

part = gpu.store(cupy.ones(96 << 20, dtype="uint8"))
large = cupy.zeros(200 << 20, dtype="uint8")
assert not part.is_in("device") and part.numpy().all()
print(f"the object is now in {part.tier} memory; {custrata.cupy.stats()}")
