//! Green contexts: streams whose kernels run on some of a device's multiprocessors (SMs).
//!
//! A green context may be current on only one thread at a time, so we never make one current. Its
//! streams are used with the primary context current, whose memory, modules and events they share.

use std::collections::HashSet;
use std::sync::Arc;
use std::{fmt, ptr};

use custrata_sys::{CUdevResource, CUdevResourceType, CUgreenCtxCreate_flags};

use super::context::{Context, NON_BLOCKING, Partition};
use crate::base::handle::{Raw, fresh_id};
use crate::base::sync::Mutex;
use crate::core::tracking::Timeline;
use crate::{Device, Error, ErrorKind, Result, Stream, StreamFlags};

/// A device's SMs, divided into disjoint groups.
#[derive(Clone, Debug)]
pub struct SmSplit {
    groups: Vec<SmGroup>,
    remainder: Option<SmGroup>,
}

impl SmSplit {
    /// The groups, which are equally large. There is at least one.
    pub fn groups(&self) -> &[SmGroup] {
        &self.groups
    }

    /// The SMs left over, which may be slower or unable to run large clusters.
    pub fn remainder(&self) -> Option<&SmGroup> {
        self.remainder.as_ref()
    }
}

/// Some of a device's SMs, from which to make a [`GreenContext`].
#[derive(Clone)]
pub struct SmGroup {
    /// Keeps alive whatever the driver's description refers to.
    context: Context,
    split: u64,
    index: usize,
    raw: CUdevResource,
}

impl SmGroup {
    /// The number of SMs.
    pub fn sm_count(&self) -> usize {
        sm_count(&self.raw)
    }
}

impl fmt::Debug for SmGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SmGroup({} SMs of {:?})", self.sm_count(), self.context.device())
    }
}

fn sm_count(resource: &CUdevResource) -> usize {
    // SAFETY: every resource starts as zeros, and any bits are a valid count.
    let count = unsafe { resource.__bindgen_anon_1.sm.smCount };
    if resource.type_ == CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM { count as usize } else { 0 }
}

impl Device {
    /// Divides the SMs into as many equal groups of at least `min_sms` as the hardware allows. The
    /// driver rounds the size up, so 1 gives the finest split.
    ///
    /// Groups have at least 2 SMs on compute capability 7.x and 4 on 8.x, in steps of 2. From 9.0
    /// on they are multiples of 8. There may be fewer groups than division suggests.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] with a driver older than CUDA 12.5, and
    /// [`ErrorKind::InvalidInput`] if not even one group can be that large.
    pub fn split_sms(&self, min_sms: usize) -> Result<SmSplit> {
        if !self.driver().has("cuGreenCtxStreamCreate") {
            let message = format!(
                "green contexts need a driver for CUDA 12.5, and this one is for {}; update it, or \
                 use plain streams",
                self.driver().version()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (context, mut all) = (self.primary_context()?, CUdevResource::default());
        let kind = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        // SAFETY: the pointer is to a live local.
        context.call(|d| unsafe { d.cuDeviceGetDevResource(self.as_raw(), &raw mut all, kind) })?;
        let total = sm_count(&all);
        let too_large = || {
            let message = format!("{total} SMs give no group of {min_sms}; ask for fewer");
            Error::new(ErrorKind::InvalidInput, message)
        };
        if min_sms > total {
            return Err(too_large());
        }
        let (least, mut count) = (min_sms.max(1) as u32, 0);
        let mut remainder = CUdevResource::default();
        let mut split = |groups: *mut CUdevResource, count: &mut u32| {
            // SAFETY: `groups` is null or has room for `count`, and the rest are live locals.
            context.call(|driver| unsafe {
                let (all, remainder) = (&raw const all, &raw mut remainder);
                driver.cuDevSmResourceSplitByCount(groups, count, all, remainder, 0, least)
            })
        };
        split(ptr::null_mut(), &mut count)?;
        if count == 0 {
            return Err(too_large());
        }
        let mut groups = vec![CUdevResource::default(); count as usize];
        split(groups.as_mut_ptr(), &mut count)?;
        groups.truncate(count as usize);

        let split = fresh_id();
        let group = |(index, raw)| SmGroup { context: context.clone(), split, index, raw };
        let remainder = (sm_count(&remainder) > 0).then(|| group((groups.len(), remainder)));
        Ok(SmSplit { groups: groups.into_iter().enumerate().map(group).collect(), remainder })
    }
}

/// Makes streams whose kernels run on some of a device's SMs. Clones are cheap.
///
/// The streams belong to the device's primary context: they take its buffers, modules, events and
/// pools, share its faults, and work from any thread.
///
/// A stream's forks, and the graphs captured from it, stay on its SMs. Disjoint groups do not
/// guarantee that kernels run at the same time, so no kernel may wait for another group's.
#[derive(Clone, Debug)]
pub struct GreenContext(Arc<Partition>);

impl GreenContext {
    /// Joins one or more different groups of one [`SmSplit`].
    pub fn new<'a>(groups: impl IntoIterator<Item = &'a SmGroup>) -> Result<Self> {
        let invalid = |problem: &str| {
            let message = format!("{problem}; a green context takes different groups of one split");
            Error::new(ErrorKind::InvalidInput, message)
        };
        let mut groups = groups.into_iter().peekable();
        let first = *groups.peek().ok_or_else(|| invalid("no SMs were given"))?;
        let (mut seen, mut resources) = (HashSet::new(), Vec::new());
        for group in groups {
            if group.split != first.split {
                return Err(invalid("the groups come from several splits"));
            }
            if !seen.insert(group.index) {
                return Err(invalid("a group was given twice"));
            }
            resources.push(group.raw);
        }
        let (primary, sm_count) = (first.context.clone(), resources.iter().map(sm_count).sum());
        let (mut description, mut raw) = (ptr::null_mut(), ptr::null_mut());
        let (start, len) = (resources.as_mut_ptr(), resources.len() as u32);
        // SAFETY: `start` points to `len` resources, and the output is a live local.
        primary.call(|driver| unsafe {
            driver.cuDevResourceGenerateDesc(&raw mut description, start, len)
        })?;
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0;
        // SAFETY: the description was just made for this device, and the output is a live local.
        primary.call_relaxed(|driver| unsafe {
            driver.cuGreenCtxCreate(&raw mut raw, description, primary.device().as_raw(), flags)
        })?;
        Ok(Self(Arc::new(Partition { primary, raw: Mutex::new(Raw::new(raw)), sm_count })))
    }

    /// The primary context, to which the streams belong.
    pub fn context(&self) -> &Context {
        &self.0.primary
    }

    /// The number of SMs that its kernels run on.
    pub fn sm_count(&self) -> usize {
        self.0.sm_count
    }

    /// Creates a stream, which keeps the green context alive.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with_priority(0)
    }

    /// Creates a stream with a priority, as [`Context::new_stream_with`] does.
    pub fn new_stream_with_priority(&self, priority: i32) -> Result<Stream> {
        let context = Context(self.context().0.clone(), Some(self.0.clone()));
        let mut raw = ptr::null_mut();
        // SAFETY: the green context is alive and locked, and the pointer is to a live local.
        context.call(|driver| unsafe {
            driver.cuGreenCtxStreamCreate(
                &raw mut raw,
                self.0.raw.lock().get(),
                NON_BLOCKING,
                priority,
            )
        })?;
        // SAFETY: the stream was just made, is ours, and works with this context current.
        Ok(Stream::on(unsafe { Timeline::new(&context, raw, true) }))
    }
}

impl Stream {
    /// Whether a [`GreenContext`] made it.
    #[doc(hidden)]
    pub fn is_green(&self) -> bool {
        self.context().1.is_some()
    }

    /// A new stream on the same SMs and with the same priority.
    pub(crate) fn new_sibling(&self) -> Result<Stream> {
        let priority = self.priority()?;
        match &self.context().1 {
            Some(partition) => GreenContext(partition.clone()).new_stream_with_priority(priority),
            None => self.context().new_stream_with(StreamFlags::empty(), priority),
        }
    }
}
