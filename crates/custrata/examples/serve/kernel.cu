// One dense layer: outputs[row] = max(0, weights * inputs[row]), for square weights.
extern "C" __global__ void dense(const float* weights, const float* inputs, float* outputs,
                                 size_t width, size_t len) {
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < len;
         i += gridDim.x * (size_t)blockDim.x) {
        const float* neuron = weights + i % width * width;
        const float* input = inputs + i / width * width;
        float sum = 0;
        for (size_t j = 0; j < width; ++j) sum += neuron[j] * input[j];
        outputs[i] = fmaxf(sum, 0);
    }
}
