//! Graphs and their nodes.

mod capture;
mod executable;
mod user_object;

use std::ffi::c_uint;
use std::sync::Arc;
use std::{ptr, slice};

use custrata_sys::{
    CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D_v2, CUDA_MEMSET_NODE_PARAMS_v1, CUcontext, CUgraph,
    CUgraphNode, CUgraphNodeType, CUmemorytype, CUresult,
};

use self::capture::Captures;
use self::executable::Executable;
use self::user_object::{References, UserObject};
use crate::entry::{In, Out};
use crate::handles::{RawHandle, Table, opaque};
use crate::schedule::Work;
use crate::state::{Call, Status, Subsystem, require};

#[derive(Default)]
pub(crate) struct Graphs {
    templates: Table<Template, 20>,
    /// Each node's graph, and its index in that graph.
    nodes: Table<(RawHandle, usize), 21>,
    executables: Table<Executable, 22>,
    user_objects: Table<References, 23>,
    captures: Captures,
    /// While this is `Some`, submissions are collected here and not queued on their stream.
    intercepted: Option<Vec<Task>>,
}

#[derive(Default)]
struct Template {
    /// Unique for the simulator's lifetime. Handles are reused; this number is not.
    id: u64,
    /// The id of the context that was current when it was made.
    context: Option<u64>,
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
}

#[derive(Clone)]
struct Node {
    handle: RawHandle,
    task: Task,
    /// The indices of the nodes that must run first.
    dependencies: Vec<usize>,
}

#[derive(Clone)]
struct Task {
    kind: CUgraphNodeType,
    label: Arc<str>,
    work: Work,
}

impl Task {
    fn new(label: Arc<str>, work: Work) -> Self {
        let kind = match &work {
            Work::Host(_) => CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST,
            _ if label.starts_with("cuMemcpy") => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
            _ if label.starts_with("cuMemset") => CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            _ => CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
        };
        Self { kind, label, work }
    }

    fn empty() -> Self {
        let kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        Self { kind, label: "an empty node".into(), work: Work::device(|_| Ok(())) }
    }
}

impl Subsystem for Graphs {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        let templates = self.templates.iter().map(|(_, graph)| (graph.context, "a graph"));
        let executables = self.executables.iter().map(|(_, e)| (Some(e.context), "an executable"));
        let objects = self.user_objects.iter().map(|_| (None, "a user object"));
        templates
            .chain(executables)
            .chain(objects)
            .map(|(context, what)| (context, what.to_owned()))
            .collect()
    }

    fn destroy_context(&mut self, context: u64) {
        self.captures.destroy_context(context);
        self.executables.extract(|executable| executable.context == context);
        for template in self.templates.extract(|template| template.context == Some(context)) {
            template.nodes.iter().for_each(|node| _ = self.nodes.remove(node.handle));
        }
    }
}

impl Graphs {
    fn destroy(&mut self, graph: RawHandle) -> Option<()> {
        let template = self.templates.remove(graph)?;
        template.nodes.iter().for_each(|node| _ = self.nodes.remove(node.handle));
        Some(())
    }

    /// The indices of nodes, which must be distinct and of this graph.
    fn indices(&self, graph: RawHandle, nodes: &[RawHandle]) -> Status<Vec<usize>> {
        let index = |&node| self.nodes.get(node).filter(|(of, _)| *of == graph).map(|(_, at)| *at);
        let indices: Option<Vec<_>> = nodes.iter().map(index).collect();
        let mut indices = indices.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        indices.sort_unstable();
        require(indices.windows(2).all(|pair| pair[0] != pair[1]))?;
        Ok(indices)
    }

    fn add(
        &mut self,
        graph: RawHandle,
        dependencies: &[RawHandle],
        task: Task,
    ) -> Status<RawHandle> {
        let dependencies = self.indices(graph, dependencies)?;
        let template = self.templates.get_mut(graph).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        let handle = self.nodes.insert((graph, template.nodes.len()));
        template.nodes.push(Node { handle, task, dependencies });
        Ok(handle)
    }
}

/// # Safety
/// `nodes` points to `len` handles, unless it is null.
unsafe fn handles(nodes: *const CUgraphNode, len: usize) -> Status<Vec<RawHandle>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    require(!nodes.is_null())?;
    // SAFETY: by the caller's promise.
    Ok(unsafe { slice::from_raw_parts(nodes, len) }.iter().map(|node| node.addr()).collect())
}

impl Call<'_> {
    fn new_template(&mut self, context: Option<u64>) -> RawHandle {
        let id = self.next_id();
        self.graphs.templates.insert(Template { id, context, ..Template::default() })
    }

    fn template(&mut self, graph: CUgraph) -> Status<&mut Template> {
        if self.graphs.templates.get(graph.addr()).is_none() {
            return Err(self.stale("a graph"));
        }
        self.graphs.templates.get_mut(graph.addr()).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)
    }

    /// A node is checked and run as a launch is.
    ///
    /// # Safety
    /// As for `cuLaunchKernel`.
    unsafe fn kernel_task(&mut self, p: CUDA_KERNEL_NODE_PARAMS_v2) -> Status<Task> {
        self.graphs.intercepted = Some(Vec::new());
        // SAFETY: by the caller's promise.
        let outcome = unsafe {
            self.cuLaunchKernel(
                p.func,
                p.gridDimX,
                p.gridDimY,
                p.gridDimZ,
                p.blockDimX,
                p.blockDimY,
                p.blockDimZ,
                p.sharedMemBytes,
                ptr::null_mut(),
                p.kernelParams,
                p.extra,
            )
        };
        let task = self.graphs.intercepted.take().and_then(|mut tasks| tasks.pop());
        outcome.and(task.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE))
    }

    /// Copies with pageable memory are not simulated.
    fn copy_task(&mut self, p: CUDA_MEMCPY3D_v2) -> Status<Task> {
        let is_known = |kind, host: usize, device| match kind {
            CUmemorytype::CU_MEMORYTYPE_ARRAY | CUmemorytype::CU_MEMORYTYPE_DEVICE => true,
            CUmemorytype::CU_MEMORYTYPE_HOST => self.memory.region_at(host as u64).is_some(),
            _ => self.memory.region_at(device).is_some(),
        };
        if !is_known(p.srcMemoryType, p.srcHost.addr(), p.srcDevice)
            || !is_known(p.dstMemoryType, p.dstHost.addr(), p.dstDevice)
        {
            return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
        }
        // SAFETY: neither end is in pageable memory.
        let (work, _) = unsafe { self.copy_3d_work(&p) }?;
        Ok(Task::new("cuMemcpy node".into(), work))
    }

    fn fill_task(&mut self, p: CUDA_MEMSET_NODE_PARAMS_v1) -> Status<Task> {
        require(matches!(p.elementSize, 1 | 2 | 4))?;
        let pattern = p.value.to_le_bytes()[..p.elementSize as usize].to_vec();
        let work = self.fill_2d_work((p.dst, p.pitch), pattern, [p.width, p.height])?;
        Ok(Task::new("cuMemset node".into(), work))
    }

    /// # Safety
    /// As for [`handles`].
    unsafe fn add_node(
        &mut self,
        out: Out<CUgraphNode>,
        graph: CUgraph,
        (dependencies, len): (*const CUgraphNode, usize),
        task: Task,
    ) -> Status {
        self.template(graph)?;
        out.set(opaque(0))?;
        // SAFETY: by the caller's promise.
        let dependencies = unsafe { handles(dependencies, len) }?;
        out.set(opaque(self.graphs.add(graph.addr(), &dependencies, task)?))
    }

    pub(crate) fn cuGraphCreate(&mut self, out: Out<CUgraph>, flags: c_uint) -> Status {
        require(flags == 0)?;
        out.set(opaque(0))?;
        let has_context = !self.thread().contexts.is_empty();
        let context = has_context.then(|| self.current().map(|context| context.id)).transpose()?;
        out.set(opaque(self.new_template(context)))
    }

    pub(crate) fn cuGraphDestroy(&mut self, graph: CUgraph) -> Status {
        require(!graph.is_null())?;
        self.graphs.destroy(graph.addr()).ok_or_else(|| self.stale("a graph"))
    }

    pub(crate) unsafe fn cuGraphAddEmptyNode(
        &mut self,
        out: Out<CUgraphNode>,
        graph: CUgraph,
        dependencies: *const CUgraphNode,
        len: usize,
    ) -> Status {
        // SAFETY: the caller gives that many nodes.
        unsafe { self.add_node(out, graph, (dependencies, len), Task::empty()) }
    }

    pub(crate) unsafe fn cuGraphAddKernelNode(
        &mut self,
        out: Out<CUgraphNode>,
        graph: CUgraph,
        dependencies: *const CUgraphNode,
        len: usize,
        parameters: In<CUDA_KERNEL_NODE_PARAMS_v2>,
    ) -> Status {
        // SAFETY: the caller gives a pointer for each parameter.
        let task = unsafe { self.kernel_task(parameters.get()?) }?;
        // SAFETY: the caller gives that many nodes.
        unsafe { self.add_node(out, graph, (dependencies, len), task) }
    }

    pub(crate) unsafe fn cuGraphAddMemcpyNode(
        &mut self,
        out: Out<CUgraphNode>,
        graph: CUgraph,
        dependencies: *const CUgraphNode,
        len: usize,
        parameters: In<CUDA_MEMCPY3D_v2>,
        _context: CUcontext,
    ) -> Status {
        let task = self.copy_task(parameters.get()?)?;
        // SAFETY: the caller gives that many nodes.
        unsafe { self.add_node(out, graph, (dependencies, len), task) }
    }

    pub(crate) unsafe fn cuGraphAddMemsetNode(
        &mut self,
        out: Out<CUgraphNode>,
        graph: CUgraph,
        dependencies: *const CUgraphNode,
        len: usize,
        parameters: In<CUDA_MEMSET_NODE_PARAMS_v1>,
        _context: CUcontext,
    ) -> Status {
        let task = self.fill_task(parameters.get()?)?;
        // SAFETY: the caller gives that many nodes.
        unsafe { self.add_node(out, graph, (dependencies, len), task) }
    }

    pub(crate) unsafe fn cuGraphAddDependencies(
        &mut self,
        graph: CUgraph,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        len: usize,
    ) -> Status {
        self.template(graph)?;
        // SAFETY: the caller gives that many nodes on each side.
        let (from, to) = unsafe { (handles(from, len)?, handles(to, len)?) };
        for (from, to) in from.into_iter().zip(to) {
            let [from, to] = [from, to].map(|node| self.graphs.indices(graph.addr(), &[node]));
            let (from, to) = (from?[0], to?[0]);
            let dependencies = &mut self.template(graph)?.nodes[to].dependencies;
            require(from != to && !dependencies.contains(&from))?;
            dependencies.push(from);
        }
        Ok(())
    }

    pub(crate) unsafe fn cuGraphGetNodes(
        &mut self,
        graph: CUgraph,
        out: *mut CUgraphNode,
        len: *mut usize,
    ) -> Status {
        let nodes = &self.template(graph)?.nodes;
        // SAFETY: the caller gives null or a live value.
        let len = unsafe { len.as_mut() }.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        if out.is_null() {
            *len = nodes.len();
            return Ok(());
        }
        for index in 0..*len {
            // SAFETY: the caller gives room for that many.
            unsafe { out.add(index).write(opaque(nodes.get(index).map_or(0, |n| n.handle))) };
        }
        *len = nodes.len().min(*len);
        Ok(())
    }

    pub(crate) fn cuGraphNodeGetType(
        &mut self,
        node: CUgraphNode,
        out: Out<CUgraphNodeType>,
    ) -> Status {
        let found = self.graphs.nodes.get(node.addr()).copied();
        let (graph, index) = found.ok_or_else(|| self.stale("a node"))?;
        out.set(self.template(opaque(graph))?.nodes[index].task.kind)
    }
}
