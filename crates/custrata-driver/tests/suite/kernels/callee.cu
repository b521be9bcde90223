// nvrtc: --gpu-architecture=compute_70 --relocatable-device-code=true

extern "C" __device__ unsigned triple(unsigned value) { return 3 * value; }
