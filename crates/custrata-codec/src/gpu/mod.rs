//! The codes on a GPU: safe wrappers for the kernels of `kernels.cu`.

use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::{
    Arg, ArgList, Context, DeviceBuffer, Error, ErrorKind, Function, LaunchConfig, Result, Slice,
    SliceMut, Stream, Table,
};

use crate::format::{Shape, Type};
use crate::plan::{Element, Plan};

/// The kernels take only buffers whose addresses are multiples of this.
pub const ALIGNMENT: usize = 16;

/// The warps in a thread block of each kernel.
const WARPS: usize = 4;
/// The most objects in a launch. Even at the largest size, their blocks can be counted in 32 bits.
const MAX_JOBS: usize = 1000;

/// For each job, whether its sample is promising, and the bytes that its blocks save.
type Savings = [u64; 2];

/// Plans, encodes and decodes in one context's memory, or in pinned memory. It may be used from any
/// thread, on any of that context's streams.
#[derive(Debug)]
pub struct Coder {
    sample: Function,
    measure: Function,
    choose: Function,
    place: Function,
    encode: Function,
    decode: Function,
    /// Idle buffers for planning. Threads that plan at the same time each take their own.
    scratch: Mutex<Vec<DeviceBuffer<Savings>>>,
}

/// The objects of one launch.
#[derive(Default)]
struct Jobs<'a> {
    first: ArgList<'a>,
    others: ArgList<'a>,
    count: usize,
    blocks: usize,
}

impl<'a> Jobs<'a> {
    /// Adds a `Job` of `kernels.cu` to the last launch, or to a new one if that is full.
    fn add<M, N>(
        launches: &mut Vec<Self>,
        (raw, shape): (impl Arg<'a, M>, Shape),
        (packed, packed_len): (impl Arg<'a, N>, usize),
        kind: Type,
    ) {
        let jobs = match launches.last_mut() {
            Some(jobs) if jobs.count < MAX_JOBS => jobs,
            _ => launches.push_mut(Self::default()),
        };
        let last_word = [jobs.blocks as u32, kind as u32];
        let list = if jobs.count == 0 { &mut jobs.first } else { &mut jobs.others };
        list.push((raw, shape.len(), packed, packed_len, last_word));
        jobs.count += 1;
        jobs.blocks += shape.blocks();
    }

    /// The kernels' `JOB_PARAMETERS`.
    fn arguments(&self) -> ArgList<'_> {
        let mut list = ArgList::new();
        list.push(&self.first);
        if self.count > 1 {
            list.push(Table(&self.others))
        } else {
            list.push(0_u64)
        };
        list.push(self.count as u32);
        list
    }

    fn thread_block_each(&self) -> LaunchConfig {
        LaunchConfig::new(self.count as u32, WARPS as u32 * 32)
    }

    fn warp_for_each_block(&self) -> LaunchConfig {
        LaunchConfig::new(self.blocks.div_ceil(WARPS) as u32, WARPS as u32 * 32)
    }
}

fn is_aligned(address: u64) -> bool {
    address.is_multiple_of(ALIGNMENT as u64)
}

fn require_aligned(raw: u64, packed: u64) -> Result<()> {
    if is_aligned(raw | packed) {
        return Ok(());
    }
    let message = format!(
        "cannot pack or unpack between {raw:#x} and {packed:#x}; use buffers that start at \
         multiples of {ALIGNMENT} bytes"
    );
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl Coder {
    /// Loads the kernels, which waits for running ones, and allocates 16 KB of device memory.
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the image is text.
        let module = unsafe { context.load_module(include_str!("kernels.ptx")) }?;
        Ok(Self {
            sample: module.function("custrata_sample")?,
            measure: module.function("custrata_measure")?,
            choose: module.function("custrata_choose")?,
            place: module.function("custrata_place")?,
            encode: module.function("custrata_encode")?,
            decode: module.function("custrata_decode")?,
            scratch: Mutex::new(vec![context.alloc(MAX_JOBS)?]),
        })
    }

    /// Measures each object, and waits for the stream once for every 1,000 of them.
    ///
    /// An object gets no plan if it would shrink by less than a twentieth, or if a sample of at
    /// most 32 blocks says so; the rest is then not read. An object under 64 bytes, over 32 GiB or
    /// not [aligned](ALIGNMENT) gets no plan either.
    pub fn plan_all(
        &self,
        stream: &Stream,
        objects: &[(Slice<'_, u8>, Element)],
    ) -> Result<Vec<Option<Plan>>> {
        stream.forbid_in_capture("planning to pack", "plan before the capture")?;
        let shape_of =
            |raw: &Slice<'_, u8>| Shape::of(raw.len()).filter(|_| is_aligned(raw.address()));
        let mut launches = Vec::new();
        for &(raw, element) in objects {
            if let Some(shape) = shape_of(&raw) {
                Jobs::add(&mut launches, (raw, shape), (0_u64, 0), element.into());
            }
        }
        let mut savings = Vec::with_capacity(objects.len());
        for jobs in &launches {
            savings.extend(self.measure(stream, jobs)?);
        }
        let mut saved = savings.into_iter().map(|[_, bytes]| bytes as usize);
        let plan = |(raw, element): &(Slice<'_, u8>, Element)| {
            Plan::if_worthwhile(shape_of(raw)?, (*element).into(), saved.next()?)
        };
        Ok(objects.iter().map(plan).collect())
    }

    fn measure(&self, stream: &Stream, jobs: &Jobs<'_>) -> Result<Vec<Savings>> {
        let spare = self.scratch.lock().pop();
        let mut scratch = spare.map_or_else(|| self.sample.context().alloc(MAX_JOBS), Ok)?;
        let outcome = scratch.slice_mut(..jobs.count).and_then(|mut savings| {
            let all = &jobs.arguments();
            // SAFETY: the kernels read the jobs' raw bytes, and write one `Savings` for each.
            unsafe {
                stream.launch(&self.sample, jobs.thread_block_each(), (all, &mut savings))?;
                stream.launch(&self.measure, jobs.warp_for_each_block(), (all, &mut savings))?;
            }
            stream.download(&savings)
        });
        self.scratch.lock().push(scratch);
        outcome
    }

    /// Queues the packing of each `(plan, raw, packed)`, which writes every packed byte.
    ///
    /// If the raw bytes have changed since their plan, they are packed as they are now. If they
    /// then need another length, the packed bytes are zeros, which no decoder accepts.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if a length is not the plan's, or a buffer is not
    /// [aligned](ALIGNMENT). Nothing is queued then.
    pub fn encode_all<'a>(
        &self,
        stream: &Stream,
        objects: impl IntoIterator<Item = (Plan, Slice<'a, u8>, SliceMut<'a, u8>)>,
    ) -> Result<()> {
        let mut launches = Vec::new();
        for (plan, raw, packed) in objects {
            plan.check_lengths(raw.len(), packed.len())?;
            require_aligned(raw.address(), packed.address())?;
            Jobs::add(&mut launches, (raw, plan.shape), (packed, plan.packed_len()), plan.kind);
        }
        for jobs in &launches {
            let all = &jobs.arguments();
            // SAFETY: the buffers are aligned, and a plan has room for the entries and the tail.
            // The last kernel writes payloads only if the second found that they fit.
            unsafe {
                stream.launch(&self.choose, jobs.warp_for_each_block(), all)?;
                stream.launch(&self.place, jobs.thread_block_each(), all)?;
                stream.launch(&self.encode, jobs.warp_for_each_block(), all)?;
            }
        }
        Ok(())
    }

    /// Queues the decoding of each `(packed, raw)`, in one launch for every 1,000. `packed` may
    /// have other bytes after the packed ones.
    ///
    /// Every raw byte is written. Damage is not reported: it gives zeros or wrong values.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if a buffer is not [aligned](ALIGNMENT), and
    /// [`ErrorKind::Corrupt`] if no packed form has such lengths. Nothing is queued then.
    pub fn decode_all<'a>(
        &self,
        stream: &Stream,
        objects: impl IntoIterator<Item = (Slice<'a, u8>, SliceMut<'a, u8>)>,
    ) -> Result<()> {
        let mut launches = Vec::new();
        for (packed, raw) in objects {
            let shape = Shape::for_decoding(packed.len(), raw.len())?;
            require_aligned(raw.address(), packed.address())?;
            // The kernel takes the type from the header.
            Jobs::add(&mut launches, (raw, shape), (packed, packed.len()), Type::Bytes);
        }
        launches.iter().try_for_each(|jobs| {
            // SAFETY: the buffers are aligned, and the packed ones reach past the entries and the
            // tail. The kernel checks each payload's range, and writes only the raw bytes.
            unsafe { stream.launch(&self.decode, jobs.warp_for_each_block(), &jobs.arguments()) }
        })
    }
}
