//! Green contexts, and splitting a device's SMs for them. Their streams belong to the primary
//! context, whose memory and faults they share.

use std::ffi::{c_int, c_uint};
use std::slice;

use custrata_sys::{
    CUcontext, CUdevResource, CUdevResourceDesc, CUdevResourceType, CUdevSmResource,
    CUdevSmResourceSplit_flags, CUdevice, CUdevice_attribute, CUgreenCtx, CUgreenCtxCreate_flags,
    CUresult, CUstream, CUstream_flags,
};

use super::Context;
use crate::ViolationKind;
use crate::api::stream::{PRIORITIES, Stream};
use crate::entry::{In, Out};
use crate::handles::{RawHandle, Table, opaque};
use crate::state::{Call, Status, Subsystem, require};

const SM: CUdevResourceType = CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
const BAD_CONFIGURATION: CUresult = CUresult::CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;

#[derive(Default)]
pub(crate) struct GreenContexts {
    /// Resource descriptions, which the driver API has no call to destroy.
    descriptions: Table<Sms, 40>,
    contexts: Table<GreenContext, 41>,
}

#[derive(Clone)]
struct GreenContext {
    /// What `cuCtxGetId` reports. Its work is scheduled under the primary context's id.
    id: u64,
    sms: Sms,
    /// The id of the primary context.
    primary: u64,
    /// The context that `cuCtxFromGreenCtx` gives.
    converted: RawHandle,
    /// The queues of its streams, some of which may have been destroyed.
    queues: Vec<u64>,
}

/// What a `CUdevResource` describes.
#[derive(Clone, Copy)]
struct Sms {
    device: usize,
    /// The split that made it, or 0 for all of a device or context.
    split: u64,
    count: c_uint,
}

impl Sms {
    fn read(resource: &CUdevResource) -> Status<Self> {
        if resource.type_ != SM {
            return Err(CUresult::CUDA_ERROR_INVALID_RESOURCE_TYPE);
        }
        let [device, split]: [u64; 2] =
            bytemuck::pod_read_unaligned(&resource._internal_padding[..16]);
        // SAFETY: the type says which field is set.
        let count = unsafe { resource.__bindgen_anon_1.sm.smCount };
        Ok(Self { device: device as usize, split, count })
    }
}

impl GreenContexts {
    /// The id of the green context that a context stands for.
    pub(super) fn id_of(&self, context: RawHandle) -> Option<u64> {
        self.contexts
            .iter()
            .find(|(_, green)| green.converted == context)
            .map(|(_, green)| green.id)
    }

    /// The converted context of the green context that made a stream, if any did.
    pub(crate) fn context_of(&self, stream: Stream) -> Option<RawHandle> {
        let owner = self.contexts.iter().find(|(_, green)| green.queues.contains(&stream.queue));
        owner.map(|(_, green)| green.converted)
    }
}

impl Subsystem for GreenContexts {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        let contexts = self.contexts.iter();
        contexts.map(|(_, green)| (Some(green.primary), "a green context".to_owned())).collect()
    }

    fn destroy_context(&mut self, context: u64) {
        self.contexts.extract(|green| green.primary == context);
    }
}

impl Call<'_> {
    /// The size of the smallest group, and the step between sizes.
    fn granularity(&self, device: usize) -> (c_uint, c_uint) {
        let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        match self.devices[device].attribute(major) {
            ..8 => (2, 2),
            8 => (4, 2),
            _ => (8, 8),
        }
    }

    fn describe(&self, sms: Sms) -> CUdevResource {
        let mut resource = CUdevResource { type_: SM, ..CUdevResource::default() };
        let hidden = [sms.device as u64, sms.split];
        resource._internal_padding[..16].copy_from_slice(bytemuck::bytes_of(&hidden));
        let (least, step) = self.granularity(sms.device);
        resource.__bindgen_anon_1.sm = CUdevSmResource {
            smCount: sms.count,
            minSmPartitionSize: least,
            smCoscheduledAlignment: step,
        };
        resource
    }

    fn all_sms(&self, device: usize) -> Sms {
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Sms { device, split: 0, count: self.devices[device].attribute(count) as c_uint }
    }

    fn green_context(&mut self, handle: CUgreenCtx) -> Status<GreenContext> {
        self.green.contexts.get(handle.addr()).cloned().ok_or_else(|| self.stale("a green context"))
    }

    pub(crate) fn cuDeviceGetDevResource(
        &mut self,
        device: CUdevice,
        out: Out<CUdevResource>,
        kind: CUdevResourceType,
    ) -> Status {
        require(kind == SM)?;
        out.set(self.describe(self.all_sms(self.ordinal(device)?)))
    }

    pub(crate) fn cuCtxGetDevResource(
        &mut self,
        context: CUcontext,
        out: Out<CUdevResource>,
        kind: CUdevResourceType,
    ) -> Status {
        require(kind == SM)?;
        let handle = self.known_context(context)?;
        let device = self.active_context(handle)?.device;
        let green = self.green.contexts.iter().find(|(_, green)| green.converted == handle);
        out.set(self.describe(green.map_or(self.all_sms(device), |(_, green)| green.sms)))
    }

    pub(crate) unsafe fn cuDevSmResourceSplitByCount(
        &mut self,
        groups: *mut CUdevResource,
        group_count: *mut c_uint,
        input: In<CUdevResource>,
        remainder: Out<CUdevResource>,
        flags: c_uint,
        min_count: c_uint,
    ) -> Status {
        use CUdevSmResourceSplit_flags as F;
        // SAFETY: the caller gives null or a live value.
        let group_count =
            unsafe { group_count.as_mut() }.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        let input = Sms::read(&input.get()?)?;
        require(input.device < self.devices.len())?;
        require(flags <= F::CU_DEV_SM_RESOURCE_SPLIT_MAX_POTENTIAL_CLUSTER_SIZE.0)?;
        if input.split != 0 || min_count > input.count {
            return Err(BAD_CONFIGURATION);
        }
        let finest = flags == F::CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING.0;
        let (least, step) = if finest { (2, 2) } else { self.granularity(input.device) };
        let size = min_count.max(least).next_multiple_of(step).min(input.count).max(1);
        if groups.is_null() {
            *group_count = input.count / size;
            return Ok(());
        }
        *group_count = (input.count / size).min(*group_count);
        let part = Sms { split: self.next_id(), ..input };
        for index in 0..*group_count as usize {
            // SAFETY: the caller gives room for at least that many.
            unsafe { groups.add(index).write(self.describe(Sms { count: size, ..part })) };
        }
        remainder.set_if_wanted(match input.count - size * *group_count {
            0 => CUdevResource::default(),
            count => self.describe(Sms { count, ..part }),
        });
        Ok(())
    }

    pub(crate) unsafe fn cuDevResourceGenerateDesc(
        &mut self,
        out: Out<CUdevResourceDesc>,
        resources: *mut CUdevResource,
        len: c_uint,
    ) -> Status {
        require(!resources.is_null() && len > 0)?;
        // SAFETY: the caller gives that many.
        let resources = unsafe { slice::from_raw_parts(resources, len as usize) };
        let mut joined = Sms::read(&resources[0])?;
        for resource in &resources[1..] {
            let part = Sms::read(resource)?;
            if part.split == 0 || part.split != joined.split {
                return Err(BAD_CONFIGURATION);
            }
            joined.count += part.count;
        }
        out.set(opaque(self.green.descriptions.insert(Sms { split: 0, ..joined })))
    }

    pub(crate) fn cuGreenCtxCreate(
        &mut self,
        out: Out<CUgreenCtx>,
        description: CUdevResourceDesc,
        device: CUdevice,
        flags: c_uint,
    ) -> Status {
        require(flags == CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM.0)?;
        let sms = self.green.descriptions.get(description.addr()).copied();
        let sms = sms.ok_or_else(|| self.stale("a resource description"))?;
        require(sms.device == self.ordinal(device)?)?;
        out.set(opaque(0))?;
        self.retain_primary(sms.device)?;
        let green_of = self.devices[sms.device].primary;
        let primary = self.contexts.get(green_of).map_or(0, |context| context.id);
        let converted = Context { green_of: Some(green_of), ..Context::inactive(sms.device) };
        let converted = self.contexts.insert(converted);
        let green =
            GreenContext { id: self.next_id(), sms, primary, converted, queues: Vec::new() };
        out.set(opaque(self.green.contexts.insert(green)))
    }

    pub(crate) fn cuGreenCtxDestroy(&mut self, handle: CUgreenCtx) -> Status {
        let green = self.green_context(handle)?;
        self.green.contexts.remove(handle.addr());
        for _ in self.streams.extract(|stream| green.queues.contains(&stream.queue)) {
            self.report(ViolationKind::Leak, "a stream outlived its green context".to_owned());
        }
        self.retire_context(green.converted);
        self.cuDevicePrimaryCtxRelease(green.sms.device as CUdevice)
    }

    pub(crate) fn cuCtxFromGreenCtx(&mut self, out: Out<CUcontext>, handle: CUgreenCtx) -> Status {
        out.set(opaque(self.green_context(handle)?.converted))
    }

    pub(crate) fn cuGreenCtxStreamCreate(
        &mut self,
        out: Out<CUstream>,
        handle: CUgreenCtx,
        flags: c_uint,
        priority: c_int,
    ) -> Status {
        let context = self.green_context(handle)?.primary;
        self.check_fault(context)?;
        require(flags == CUstream_flags::CU_STREAM_NON_BLOCKING.0)?;
        out.set(opaque(0))?;
        let (queue, priority) =
            (self.open_queue(context), priority.clamp(PRIORITIES.0, PRIORITIES.1));
        if let Some(green) = self.green.contexts.get_mut(handle.addr()) {
            green.queues.push(queue);
        }
        out.set(opaque(self.streams.insert(Stream { queue, context, flags, priority })))
    }
}
