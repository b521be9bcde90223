//! The service: it gathers requests into batches, and keeps several batches in flight.

use std::sync::Arc;

use custrata::pool::PinnedPool;
use custrata::storage::Stored;
use custrata::{Function, MIB, Result, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::model::{self, Row, WIDTH};

/// Batches wait for room in this, which bounds the work in flight.
const STAGING_BYTES: usize = 2 * MIB;

pub struct Request {
    pub input: Row,
    pub reply: oneshot::Sender<Result<Row>>,
}

pub struct Service {
    gpu: Runtime,
    staging: PinnedPool,
    weights: Stored<Row>,
    dense: Function,
}

impl Service {
    pub fn new(gpu: &Runtime) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            staging: PinnedPool::builder(gpu.context()).limit(STAGING_BYTES).build()?,
            weights: gpu.storage().insert(&model::weights())?,
            // SAFETY: it is PTX, which the driver checks.
            dense: unsafe { gpu.context().load_module(model::PTX) }?.function("dense")?,
        }))
    }

    /// Serves until the channel closes, and returns the number of batches.
    pub async fn run(self: Arc<Self>, mut queue: mpsc::Receiver<Request>, most: usize) -> usize {
        let mut batches = 0;
        loop {
            let mut batch = Vec::new();
            if queue.recv_many(&mut batch, most).await == 0 {
                return batches;
            }
            batches += 1;
            tokio::spawn(self.clone().answer(batch));
        }
    }

    async fn answer(self: Arc<Self>, batch: Vec<Request>) {
        let outputs = self.infer(&batch).await;
        for (row, request) in batch.into_iter().enumerate() {
            // A client that has given up is no error.
            _ = request.reply.send(outputs.as_ref().map(|rows| rows[row]).map_err(Clone::clone));
        }
    }

    /// Wherever this has to wait, the thread goes on with other requests.
    async fn infer(&self, batch: &[Request]) -> Result<Vec<Row>> {
        let (gpu, stream, rows) = (&self.gpu, self.gpu.stream(), batch.len());
        let mut staged = self.staging.alloc_async::<Row>(rows).await?;
        staged.writable().await?;
        staged.write()?.iter_mut().zip(batch).for_each(|(row, request)| *row = request.input);

        let weights = gpu.storage().acquire(self.weights.shared(), &stream).await?;
        let mut memory = gpu.device_pool().alloc_async::<Row>(&stream, 2 * rows).await?;
        let (mut inputs, mut outputs) = memory.split_at_mut(rows)?;
        stream.copy(&staged, &mut inputs)?;
        let len = rows * WIDTH;
        // SAFETY: the kernel reads the weights and `len` inputs, and writes `len` outputs.
        unsafe { stream.launch(&self.dense, len, (&weights, &inputs, &mut outputs, WIDTH, len)) }?;
        stream.download_async(&outputs).await
    }
}
