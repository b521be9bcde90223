// nvrtc: --gpu-architecture=compute_60 --relocatable-device-code=true

extern "C" __device__ unsigned triple(unsigned value) { return 3 * value; }
