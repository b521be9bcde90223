//! Executable graphs. Unrelated nodes run on different queues, so a missing edge shows as a race.

use std::ffi::c_ulonglong;
use std::sync::Arc;

use custrata_sys::{
    CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D_v2, CUDA_MEMSET_NODE_PARAMS_v1, CUcontext, CUgraph,
    CUgraphExec, CUgraphExecUpdateResult, CUgraphExecUpdateResultInfo, CUgraphInstantiate_flags,
    CUgraphNode, CUresult, CUstream,
};

use super::{Node, Task, UserObject};
use crate::clock::VectorClock;
use crate::contract::Contract;
use crate::entry::{In, Out};
use crate::handles::opaque;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

#[derive(Clone)]
pub(super) struct Executable {
    /// The id of the context.
    pub(super) context: u64,
    /// The id of the graph that it was made from, whose node handles identify its nodes.
    template: u64,
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
    /// Each node's index and queue, in topological order.
    order: Vec<(usize, u64)>,
    /// The end of the last launch, which the next launch waits for.
    last_launch: VectorClock,
}

/// The indices of the nodes, each after its dependencies. A cycle is an error.
fn topological_order(nodes: &[Node]) -> Status<Vec<usize>> {
    let mut dependents = vec![Vec::new(); nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        node.dependencies.iter().for_each(|&before| dependents[before].push(index));
    }
    let mut waiting: Vec<_> = nodes.iter().map(|node| node.dependencies.len()).collect();
    let mut ready: Vec<_> = (0..nodes.len()).filter(|&index| waiting[index] == 0).collect();
    let mut order = Vec::new();
    while let Some(index) = ready.pop() {
        order.push(index);
        for &dependent in &dependents[index] {
            waiting[dependent] -= 1;
            ready.extend((waiting[dependent] == 0).then_some(dependent));
        }
    }
    require(order.len() == nodes.len()).map(|()| order)
}

impl Call<'_> {
    fn executable(&mut self, handle: CUgraphExec) -> Status<&mut Executable> {
        let context = self.graphs.executables.get(handle.addr()).map(|found| found.context);
        let context = context.ok_or_else(|| self.stale("an executable graph"))?;
        self.check_fault(context)?;
        self.graphs.executables.get_mut(handle.addr()).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)
    }

    pub(crate) fn cuGraphInstantiateWithFlags(
        &mut self,
        out: Out<CUgraphExec>,
        graph: CUgraph,
        flags: c_ulonglong,
    ) -> Status {
        use CUgraphInstantiate_flags as F;
        let exclusive = F::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH.0
            | F::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH.0;
        let rest = flags & !u64::from(F::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0);
        require(rest & !u64::from(exclusive) == 0 && rest.count_ones() <= 1)?;
        let context = self.current()?.id;
        let (template, nodes, objects) =
            self.template(graph).map(|t| (t.id, t.nodes.clone(), t.objects.clone()))?;
        out.set(opaque(0))?;
        // A node reuses the queue of a dependency, unless another node already has.
        let mut vacant: Vec<Option<u64>> = vec![None; nodes.len()];
        let mut order = Vec::new();
        for index in topological_order(&nodes)? {
            let inherited =
                nodes[index].dependencies.iter().find_map(|&before| vacant[before].take());
            let queue = inherited.unwrap_or_else(|| self.open_queue(context));
            vacant[index] = Some(queue);
            order.push((index, queue));
        }
        let last_launch = VectorClock::default();
        let executable = Executable { context, template, nodes, objects, order, last_launch };
        out.set(opaque(self.graphs.executables.insert(executable)))
    }

    pub(crate) fn cuGraphExecDestroy(&mut self, handle: CUgraphExec) -> Status {
        require(!handle.is_null())?;
        let executable = self.graphs.executables.remove(handle.addr());
        let executable = executable.ok_or_else(|| self.stale("an executable graph"))?;
        for (_, queue) in executable.order {
            self.schedule.close(queue);
        }
        Ok(())
    }

    pub(crate) fn cuGraphUpload(&mut self, handle: CUgraphExec, stream: CUstream) -> Status {
        self.current_stream(stream)?;
        self.executable(handle).map(drop)
    }

    pub(crate) fn cuGraphLaunch(&mut self, handle: CUgraphExec, stream: CUstream) -> Status {
        let stream = self.current_stream(stream)?;
        self.refuse_capturing(stream)?;
        let Executable { context, nodes, objects, order, last_launch, .. } =
            self.executable(handle)?.clone();
        self.require_current(context, "an executable graph")?;
        let declared = Contract::take().map(Arc::new);
        let mut start = self.end_of_stream(stream);
        start.join(&last_launch);
        let (mut ends, mut end) = (vec![VectorClock::default(); nodes.len()], start.clone());
        for (index, queue) in order {
            let Node { task, dependencies, .. } = &nodes[index];
            self.add_dependency(queue, &start);
            dependencies.iter().for_each(|&before| self.add_dependency(queue, &ends[before]));
            let work = declared.iter().fold(task.work.clone(), |work, it| it.widen(work));
            ends[index] = self.enqueue(queue, task.label.clone(), work);
            end.join(&ends[index]);
            if matches!(task.work, Work::Host(_)) {
                self.start_host_thread(queue)?;
            }
        }
        self.add_dependency(stream.queue, &end);
        self.executable(handle)?.last_launch = end;
        // The whole launch takes one place in the stream's queue, and holds the user objects.
        let ending = Work::device(move |_| {
            let _held = &objects;
            Ok(())
        });
        self.submit(stream, ending).map(drop)
    }

    pub(crate) fn cuGraphExecUpdate(
        &mut self,
        handle: CUgraphExec,
        graph: CUgraph,
        out: Out<CUgraphExecUpdateResultInfo>,
    ) -> Status {
        use CUgraphExecUpdateResult as R;
        let (new, objects) = self.template(graph).map(|t| (t.nodes.clone(), t.objects.clone()))?;
        let old = &mut self.executable(handle)?.nodes;
        let differ =
            |same: fn(&Node, &Node) -> bool| !old.iter().zip(&new).all(|(a, b)| same(a, b));
        let result = if old.len() != new.len() || differ(|a, b| a.dependencies == b.dependencies) {
            R::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED
        } else if differ(|a, b| a.task.kind == b.task.kind) {
            R::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED
        } else {
            R::CU_GRAPH_EXEC_UPDATE_SUCCESS
        };
        out.set(CUgraphExecUpdateResultInfo { result, ..Default::default() })?;
        if result != R::CU_GRAPH_EXEC_UPDATE_SUCCESS {
            return Err(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
        }
        old.iter_mut().zip(new).for_each(|(old, new)| old.task = new.task);
        self.executable(handle)?.objects = objects;
        Ok(())
    }

    fn set_task(&mut self, handle: CUgraphExec, node: CUgraphNode, task: Task) -> Status {
        let found = self.graphs.nodes.get(node.addr()).copied();
        let (graph, index) = found.ok_or_else(|| self.stale("a node"))?;
        let template = self.template(opaque(graph))?.id;
        let executable = self.executable(handle)?;
        require(executable.template == template)?;
        let node = executable.nodes.get_mut(index).filter(|node| node.task.kind == task.kind);
        node.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?.task = task;
        Ok(())
    }

    pub(crate) unsafe fn cuGraphExecKernelNodeSetParams(
        &mut self,
        handle: CUgraphExec,
        node: CUgraphNode,
        parameters: In<CUDA_KERNEL_NODE_PARAMS_v2>,
    ) -> Status {
        // SAFETY: the caller gives a pointer for each parameter.
        let task = unsafe { self.kernel_task(parameters.get()?) }?;
        self.set_task(handle, node, task)
    }

    pub(crate) fn cuGraphExecMemcpyNodeSetParams(
        &mut self,
        handle: CUgraphExec,
        node: CUgraphNode,
        parameters: In<CUDA_MEMCPY3D_v2>,
        _context: CUcontext,
    ) -> Status {
        let task = self.copy_task(parameters.get()?)?;
        self.set_task(handle, node, task)
    }

    pub(crate) fn cuGraphExecMemsetNodeSetParams(
        &mut self,
        handle: CUgraphExec,
        node: CUgraphNode,
        parameters: In<CUDA_MEMSET_NODE_PARAMS_v1>,
        _context: CUcontext,
    ) -> Status {
        let task = self.fill_task(parameters.get()?)?;
        self.set_task(handle, node, task)
    }
}
