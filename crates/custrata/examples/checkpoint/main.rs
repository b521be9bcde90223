//! Streams a checkpoint's matrices from their files through cuBLAS, within a budget.
//!
//! cuBLAS gets real `CudaSlice`s, and works on the per-thread default stream, as it does under candle.
//!
//! `cargo run --release --features cudarc --example checkpoint -- --help`

mod options;

use std::process::ExitCode;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cudaDataType};
use cudarc::cublas::{CudaBlas, result};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use custrata::Runtime;
use custrata::interop::cudarc::{SharedStream, export_context};
use custrata::storage::{ElementType, StoredTensor};

/// Errors come from custrata, cudarc and cuBLAS.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A tensor that cuBLAS can multiply.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    tensor: &'a StoredTensor,
    rows: i32,
    columns: i32,
    data_type: cudaDataType,
    /// The bytes of the number 1.
    one: &'static [u8],
}

impl<'a> Matrix<'a> {
    fn new(tensor: &'a StoredTensor) -> Option<Self> {
        let (data_type, one): (_, &[u8]) = match tensor.element_type() {
            ElementType::F16 => (cudaDataType::CUDA_R_16F, &[0x00, 0x3c]),
            ElementType::Bf16 => (cudaDataType::CUDA_R_16BF, &[0x80, 0x3f]),
            ElementType::F32 => (cudaDataType::CUDA_R_32F, &[0x00, 0x00, 0x80, 0x3f]),
            _ => return None,
        };
        let &[rows @ (1..), columns @ (1..)] = tensor.shape() else { return None };
        let (rows, columns) = (rows.try_into().ok()?, columns.try_into().ok()?);
        Some(Self { tensor, rows, columns, data_type, one })
    }

    /// Computes `y = weights x`. The arguments are cudarc's types, as another library's would be.
    fn apply(
        &self,
        blas: &CudaBlas,
        weights: &CudaSlice<u8>,
        x: &CudaSlice<u8>,
        y: &mut CudaSlice<f32>,
    ) -> Result<()> {
        let (Self { rows, columns, data_type, .. }, stream) = (*self, weights.stream());
        let ((weights, _reads), (x, _also_reads)) =
            (weights.device_ptr(stream), x.device_ptr(stream));
        let (y, _writes) = y.device_ptr_mut(stream);
        // SAFETY: `weights` has `rows` times `columns` elements, `x` has `columns` and `y` has `rows`.
        let outcome = unsafe {
            result::gemm_ex(
                *blas.handle(),
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                rows,
                1,
                columns,
                std::ptr::from_ref(&1.0_f32).cast(),
                weights as _,
                data_type,
                columns,
                x as _,
                data_type,
                columns,
                std::ptr::from_ref(&0.0_f32).cast(),
                y as _,
                cudaDataType::CUDA_R_32F,
                rows,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        Ok(outcome.map_err(|error| format!("cuBLAS failed with {:?}", error.0))?)
    }
}

/// Each matrix times a vector of ones. Reads, uploads and products overlap.
fn row_sums(gpu: &Runtime, matrices: &[Matrix]) -> Result<Vec<Vec<f32>>> {
    // SAFETY: the library on the loader's path is trusted.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err(
            "cuBLAS was not found; add the folder of libcublas.so to LD_LIBRARY_PATH".into()
        );
    }
    let (stream, context) = (gpu.stream(), export_context(gpu.context())?);
    // SAFETY: nothing is captured, and loans go only to the stream that they name.
    let shared = unsafe { SharedStream::export(&stream, &context) }?;
    let per_thread = context.per_thread_stream();
    let (blas, mut sums) = (CudaBlas::new(per_thread.clone())?, Vec::new());

    let scan = gpu.storage().scan(matrices.iter().map(|it| it.tensor.as_bytes()), &stream);
    for (matrix, weights) in matrices.iter().zip(scan) {
        let (weights, x) = (weights?, stream.upload(&matrix.one.repeat(matrix.columns as usize))?);
        let y = sums.push_mut(stream.alloc::<f32>(matrix.rows as usize)?);
        shared.lend_on(&per_thread, (&weights, &x, y), |(weights, x, y)| {
            // SAFETY: the three slices stay in this closure, are used on `per_thread`, and only `y` is written.
            let (weights, x, mut y) =
                unsafe { (weights.into_cuda_slice(), x.into_cuda_slice(), y.into_cuda_slice()) };
            matrix.apply(&blas, &weights, &x, &mut y)
        })??;
    }
    sums.iter().map(|y| Ok(stream.download(y)?)).collect()
}

fn main() -> ExitCode {
    options::run()
}
