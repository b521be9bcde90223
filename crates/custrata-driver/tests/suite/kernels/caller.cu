// nvrtc: --gpu-architecture=compute_60 --relocatable-device-code=true

extern "C" __device__ unsigned triple(unsigned value);

extern "C" __global__ void call_triple(unsigned* value) { *value = triple(*value); }
