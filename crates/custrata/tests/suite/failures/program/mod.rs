//! The program, in parts that each start afresh: a sweep's time grows as the square of its length.

mod arrays;
mod contexts;
mod graphs;
mod kernels;
mod launches;
mod memory;
mod pools;
mod runtime;
mod sharing;
mod storage;

use std::cell::RefCell;
use std::ops::Deref;

use custrata::{Context, Device, Result};
use custrata_testkit::Gpu;

pub use self::sharing::{EXPORTER, export};
use super::injector::Injector;

pub struct Part {
    pub name: &'static str,
    pub run: fn(&Fixture) -> Result<()>,
    /// Driver functions and file operations that a sweep of this part has to fail.
    pub reaches: &'static str,
}

/// What a part runs on.
pub struct Fixture<'a> {
    gpu: &'a Gpu,
    injector: Injector,
    contexts: RefCell<Vec<Context>>,
}

impl<'a> Fixture<'a> {
    pub fn new(gpu: &'a Gpu, injector: Injector) -> Self {
        Self { gpu, injector, contexts: vec![gpu.context.clone()].into() }
    }

    /// The contexts in which a fault may have occurred.
    pub fn contexts(&self) -> Vec<Context> {
        self.contexts.borrow().clone()
    }

    fn keep(&self, context: Context) -> Context {
        self.contexts.borrow_mut().push(context.clone());
        context
    }

    fn second_device(&self) -> Result<Option<Device>> {
        let has_two = ok!(Device::count(self.driver())) > 1;
        has_two.then(|| Ok(ok!(Device::new(self.driver(), 1)))).transpose()
    }
}

impl Deref for Fixture<'_> {
    type Target = Gpu;

    fn deref(&self) -> &Gpu {
        self.gpu
    }
}

macro_rules! parts {
    ($($module:ident::$name:ident $reaches:literal)*) => {
        pub const PARTS: &[Part] =
            &[$(Part { name: stringify!($name), run: $module::$name, reaches: $reaches }),*];

        mod survives_each_failure {$(
            #[test]
            fn $name() {
                let part = super::PARTS.iter().find(|part| part.name == stringify!($name));
                crate::failures::sweep::each_call_of(part.unwrap());
            }
        )*}
    };
}

parts! {
    contexts::devices "cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetName
        cuDeviceGetPCIBusId cuDeviceGetUuid cuDeviceTotalMem cuDevicePrimaryCtxGetState
        cuDevicePrimaryCtxRelease cuDevicePrimaryCtxReset cuDevicePrimaryCtxRetain
        cuDevicePrimaryCtxSetFlags"
    contexts::contexts "cuCtxCreate cuCtxDestroy cuCtxGetApiVersion cuCtxGetCacheConfig
        cuCtxGetCurrent cuCtxGetDevice cuCtxGetFlags cuCtxGetLimit cuCtxGetSharedMemConfig
        cuCtxGetStreamPriorityRange cuCtxPopCurrent cuCtxPushCurrent cuCtxSetCacheConfig
        cuCtxSetLimit cuCtxSetSharedMemConfig cuCtxSynchronize cuMemGetInfo cuStreamCreate
        cuThreadExchangeStreamCaptureMode"
    contexts::streams "cuEventCreate cuEventDestroy cuEventElapsedTime cuEventQuery cuEventRecord
        cuEventSynchronize cuLaunchHostFunc cuStreamCreateWithPriority
        cuStreamDestroy cuStreamGetCtx cuStreamGetFlags cuStreamGetPriority cuStreamQuery
        cuStreamSynchronize cuStreamWaitEvent"
    contexts::green_contexts "cuDevResourceGenerateDesc cuDevSmResourceSplitByCount
        cuDeviceGetDevResource cuGreenCtxCreate cuGreenCtxDestroy cuGreenCtxStreamCreate"
    contexts::peers "cuCtxDisablePeerAccess cuCtxEnablePeerAccess cuDeviceCanAccessPeer
        cuDeviceGetP2PAttribute cuMemcpyPeerAsync"
    memory::device_memory "cuMemAlloc cuMemFree cuMemcpyAsync cuMemsetD8Async cuMemsetD16Async
        cuMemsetD32Async cuPointerGetAttributes"
    memory::host_memory "cuMemFreeHost cuMemHostAlloc cuMemHostGetDevicePointer cuMemHostRegister
        cuMemHostUnregister cuMemAdvise cuMemAllocManaged cuMemPrefetchAsync cuStreamAttachMemAsync"
    memory::virtual_memory "cuMemAddressFree cuMemAddressReserve cuMemCreate
        cuMemGetAllocationGranularity cuMemMap cuMemRelease cuMemSetAccess cuMemUnmap"
    memory::driver_pool "cuDeviceGetDefaultMemPool cuMemAllocAsync cuMemFreeAsync
        cuMemPoolGetAttribute cuMemPoolSetAttribute cuMemPoolTrimTo"
    memory::transfers "cuMemcpyBatchAsync cuMemHostRegister"
    sharing::sharing "cuIpcCloseMemHandle cuIpcGetEventHandle cuIpcGetMemHandle
        cuIpcOpenEventHandle cuIpcOpenMemHandle cuMemExportToShareableHandle
        cuMemGetAddressRange cuMemImportFromShareableHandle"
    launches::modules "cuFuncGetAttribute cuFuncGetName cuFuncGetParamInfo cuLinkAddData
        cuLinkComplete cuLinkCreate cuLinkDestroy cuModuleGetFunction cuModuleGetGlobal
        cuModuleLoadDataEx cuModuleUnload"
    launches::launches "cuFuncSetAttribute cuFuncSetCacheConfig cuLaunchKernel cuLaunchKernelEx
        cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxActiveClusters
        cuTensorMapEncodeTiled"
    graphs::captures "cuGraphDestroy cuGraphExecDestroy cuGraphExecUpdate
        cuGraphInstantiateWithFlags cuGraphLaunch cuStreamBeginCapture cuStreamEndCapture
        cuStreamGetCaptureInfo cuStreamUpdateCaptureDependencies"
    graphs::explicit_graphs "cuGraphAddEmptyNode cuGraphAddKernelNode cuGraphAddMemcpyNode
        cuGraphAddMemsetNode cuGraphCreate cuGraphExecKernelNodeSetParams
        cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams"
    arrays::textures "cuArray3DCreate cuArrayDestroy cuMemcpy3DAsync cuSurfObjectCreate
        cuSurfObjectDestroy cuTexObjectCreate cuTexObjectDestroy"
    arrays::regions "cuMemAllocPitch cuMemsetD2D8Async cuMemsetD2D16Async cuMemsetD2D32Async"
    arrays::array_pool "cuArrayGetMemoryRequirements cuMipmappedArrayCreate cuMipmappedArrayDestroy
        cuMipmappedArrayGetLevel cuMipmappedArrayGetMemoryRequirements"
    pools::device_pool "cuMemCreate cuMemMap cuMemSetAccess cuMemUnmap cuStreamWaitEvent"
    pools::plain_pool "cuMemAlloc cuMemFree cuMemsetD8Async"
    pools::pinned_pool "cuMemHostRegister cuMemHostUnregister"
    storage::tiers "cuMemcpyAsync cuMemHostRegister Open Read Write Remove"
    storage::kinds "cuArray3DCreate cuMemcpy3DAsync Open Read Write Remove"
    storage::persistence "cuMemcpyAsync Allocate Link List Lock MakeFolder Open Read Remove
        RemoveFolder Rename Stat Sync Write"
    runtime::futures "cuEventQuery cuEventRecord"
    runtime::instances "cuLaunchKernel cuModuleLoadDataEx"
    runtime::kernel_state "cuLaunchKernel cuModuleGetGlobal"
    runtime::profiler "cuEventElapsedTime"
}
