//! The work of one explicit node, checked and ready for the driver.

use std::ffi::c_void;
use std::ptr;

use custrata_sys::{
    CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D_v2, CUDA_MEMSET_NODE_PARAMS_v1, CUgraph, CUgraphExec,
    CUgraphNode, CUgraphNode_st, CUmemorytype,
};

use crate::base::handle::Raw;
use crate::core::tracking::Use;
use crate::transfer::repeating_word;
use crate::{
    Arg, ArgList, Context, Error, ErrorKind, Function, LaunchConfig, LengthMismatch, Pod, Result,
    Slice, SliceMut,
};

/// The kind of a node, which an update cannot change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum NodeKind {
    Empty,
    Launch,
    Copy,
    Fill,
}

pub(super) struct Operation<'a> {
    /// The uses and, for a launch, the arguments.
    list: ArgList<'a>,
    parameters: Parameters,
}

enum Parameters {
    Empty,
    /// Without the pointer to its arguments, which may still move.
    Launch(CUDA_KERNEL_NODE_PARAMS_v2),
    Copy(CUDA_MEMCPY3D_v2),
    Fill(CUDA_MEMSET_NODE_PARAMS_v1),
}

impl<'a> Operation<'a> {
    pub(super) fn empty() -> Self {
        Self { list: ArgList::new(), parameters: Parameters::Empty }
    }

    pub(super) fn launch<M>(
        function: &'a Function,
        config: LaunchConfig,
        arguments: impl Arg<'a, M>,
    ) -> Result<Self> {
        config.require_plain()?;
        let mut list = ArgList::new();
        list.declare(function.as_use()).push(arguments);
        let checked = function.check(&config, &list)?;
        if checked.grid.contains(&0) {
            return Ok(Self::empty());
        }
        let parameters = Parameters::Launch(CUDA_KERNEL_NODE_PARAMS_v2 {
            func: function.as_raw(),
            gridDimX: checked.grid[0],
            gridDimY: checked.grid[1],
            gridDimZ: checked.grid[2],
            blockDimX: checked.block[0],
            blockDimY: checked.block[1],
            blockDimZ: checked.block[2],
            sharedMemBytes: checked.shared_bytes,
            ..Default::default()
        });
        Ok(Self { list, parameters })
    }

    pub(super) fn copy<T: Pod>(from: Slice<'a, T>, to: SliceMut<'a, T>) -> Result<Self> {
        LengthMismatch::check(from.len(), to.len())?;
        let bytes = from.bytes();
        if bytes == 0 {
            return Ok(Self::empty());
        }
        // One row needs no pitch, and the driver refuses one of 2 GiB or more.
        let pitch = if bytes <= i32::MAX as usize { bytes } else { 0 };
        let parameters = Parameters::Copy(CUDA_MEMCPY3D_v2 {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcDevice: from.unified_address(),
            srcPitch: pitch,
            srcHeight: 1,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstDevice: to.unified_address(),
            dstPitch: pitch,
            dstHeight: 1,
            WidthInBytes: bytes,
            Height: 1,
            Depth: 1,
            ..Default::default()
        });
        let mut list = ArgList::new();
        list.declare(from.as_use()).declare(to.as_use());
        Ok(Self { list, parameters })
    }

    pub(super) fn fill<T: Pod>(target: SliceMut<'a, T>, value: T) -> Result<Self> {
        let (start, pattern) = (target.unified_address(), bytemuck::bytes_of(&value));
        if target.bytes() == 0 {
            return Ok(Self::empty());
        }
        let word = repeating_word(pattern, start).ok_or_else(|| {
            let message = "a fill node can only repeat an aligned word of up to 4 bytes; \
                           fill this value in a capture, or with a kernel";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let (mut value, width) = ([0; 4], word.len());
        value[..width].copy_from_slice(word);
        let parameters = Parameters::Fill(CUDA_MEMSET_NODE_PARAMS_v1 {
            dst: start,
            pitch: 0,
            value: u32::from_le_bytes(value),
            elementSize: width as u32,
            width: target.bytes() / width,
            height: 1,
        });
        let mut list = ArgList::new();
        list.declare(target.as_use());
        Ok(Self { list, parameters })
    }

    pub(super) fn kind(&self) -> NodeKind {
        match self.parameters {
            Parameters::Empty => NodeKind::Empty,
            Parameters::Launch(_) => NodeKind::Launch,
            Parameters::Copy(_) => NodeKind::Copy,
            Parameters::Fill(_) => NodeKind::Fill,
        }
    }

    /// The operation's uses, if work in `context` can access them all.
    pub(super) fn uses(&self, context: &Context) -> Result<&[Use<'a>]> {
        self.list.uses().iter().try_for_each(|used| used.resource.check_access(context))?;
        Ok(self.list.uses())
    }

    /// # Safety
    /// The graph is alive and unshared, and `after` are its nodes.
    pub(super) unsafe fn add_to(
        &self,
        context: &Context,
        graph: CUgraph,
        after: &[Raw<CUgraphNode_st>],
    ) -> Result<CUgraphNode> {
        let mut node = ptr::null_mut();
        let (out, count, owner) = (&raw mut node, after.len(), context.as_raw());
        let after = if after.is_empty() { ptr::null() } else { after.as_ptr().cast() };
        // SAFETY: by the caller's promise. The driver copies the parameters and the arguments.
        context.call_relaxed(|d| unsafe {
            match &self.parameters {
                Parameters::Empty => d.cuGraphAddEmptyNode(out, graph, after, count),
                Parameters::Launch(launch) => self.list.with_pointers(d, |arguments| {
                    d.cuGraphAddKernelNode(out, graph, after, count, &with(launch, arguments))
                }),
                Parameters::Copy(p) => d.cuGraphAddMemcpyNode(out, graph, after, count, p, owner),
                Parameters::Fill(p) => d.cuGraphAddMemsetNode(out, graph, after, count, p, owner),
            }
        })?;
        Ok(node)
    }

    /// # Safety
    /// The executable is alive and unshared, and was made of a living graph that has the node.
    pub(super) unsafe fn replace(
        &self,
        context: &Context,
        executable: CUgraphExec,
        node: CUgraphNode,
    ) -> Result<()> {
        let owner = context.as_raw();
        // SAFETY: by the caller's promise. The driver copies the parameters and the arguments.
        context.call_relaxed(|d| unsafe {
            match &self.parameters {
                Parameters::Empty => Ok(()),
                Parameters::Launch(launch) => self.list.with_pointers(d, |arguments| {
                    d.cuGraphExecKernelNodeSetParams(executable, node, &with(launch, arguments))
                }),
                Parameters::Copy(p) => d.cuGraphExecMemcpyNodeSetParams(executable, node, p, owner),
                Parameters::Fill(p) => d.cuGraphExecMemsetNodeSetParams(executable, node, p, owner),
            }
        })
    }
}

fn with(
    launch: &CUDA_KERNEL_NODE_PARAMS_v2,
    arguments: *mut *mut c_void,
) -> CUDA_KERNEL_NODE_PARAMS_v2 {
    CUDA_KERNEL_NODE_PARAMS_v2 { kernelParams: arguments, ..*launch }
}
