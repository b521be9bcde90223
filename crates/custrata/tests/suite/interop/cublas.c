// The little of cuBLAS that the examples call, on the CPU. It moves the matrices on the
// handle's stream, so the simulator checks their order and bounds.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuStreamSynchronize(void *stream);

enum { SUCCESS = 0, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };

typedef struct { void *stream; } Handle;

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof(Handle));
    return SUCCESS;
}

int cublasDestroy_v2(Handle *handle) {
    free(handle);
    return SUCCESS;
}

int cublasSetStream_v2(Handle *handle, void *stream) {
    handle->stream = stream;
    return SUCCESS;
}

int cublasSgemm_v2(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha,
                   const float *a, int lda, const float *b, int ldb, const float *beta, float *c,
                   int ldc) {
    if (transa || transb || lda < m || ldb < k || ldc < m) return NOT_SUPPORTED;
    float x[k][lda], y[n][ldb], z[n][ldc];
    void *stream = handle->stream;
    if (cuMemcpyDtoHAsync_v2(x, a, sizeof x, stream) || cuMemcpyDtoHAsync_v2(y, b, sizeof y, stream) ||
        cuMemcpyDtoHAsync_v2(z, c, sizeof z, stream) || cuStreamSynchronize(stream))
        return EXECUTION_FAILED;
    for (int column = 0; column < n; column++) {
        for (int row = 0; row < m; row++) {
            float sum = 0;
            for (int i = 0; i < k; i++) sum += x[i][row] * y[column][i];
            z[column][row] = *alpha * sum + *beta * z[column][row];
        }
    }
    const char *error = getenv("CUBLAS_STAND_IN_ERROR");
    if (error) z[n - 1][m - 1] += atof(error);
    return cuMemcpyHtoDAsync_v2(c, z, sizeof z, stream) ? EXECUTION_FAILED : SUCCESS;
}

enum { FLOAT32 = 0, BFLOAT16 = 14 };

static float element(const char *values, int type, int index) {
    uint32_t bits = 0;
    if (type == FLOAT32) memcpy(&bits, values + 4 * index, 4);
    else memcpy((char *)&bits + 2, values + 2 * index, 2);
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

// Only a transposed matrix times a vector.
int cublasGemmEx(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha,
                 const void *a, int type, int lda, const void *b, int b_type, int ldb,
                 const float *beta, float *c, int c_type, int ldc, int compute_type, int algorithm) {
    if (!transa || transb || n != 1 || lda < k || ldb < k || ldc < m || *beta != 0 || b_type != type ||
        c_type != FLOAT32 || (type != FLOAT32 && type != BFLOAT16))
        return NOT_SUPPORTED;
    int size = type == FLOAT32 ? 4 : 2;
    char x[m][lda * size], y[k * size];
    float z[m];
    void *stream = handle->stream;
    if (cuMemcpyDtoHAsync_v2(x, a, sizeof x, stream) || cuMemcpyDtoHAsync_v2(y, b, sizeof y, stream) ||
        cuStreamSynchronize(stream))
        return EXECUTION_FAILED;
    for (int row = 0; row < m; row++) {
        z[row] = 0;
        for (int i = 0; i < k; i++) z[row] += *alpha * element(x[row], type, i) * element(y, type, i);
    }
    return cuMemcpyHtoDAsync_v2(c, z, sizeof z, stream) ? EXECUTION_FAILED : SUCCESS;
}
