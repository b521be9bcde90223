//! Executable graphs. Unrelated nodes run on different lanes, so a missing edge shows as a race.

use std::ffi::c_ulonglong;
use std::sync::Arc;

use custrata_sys::{
    CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D_v2, CUDA_MEMSET_NODE_PARAMS_v1, CUcontext, CUgraph,
    CUgraphExec, CUgraphExecUpdateResult, CUgraphExecUpdateResultInfo, CUgraphInstantiate_flags,
    CUgraphNode, CUresult, CUstream,
};

use super::{Node, Task, UserObject};
use crate::contract::Contract;
use crate::entry::{In, Out};
use crate::handles::opaque;
use crate::schedule::{Clock, Work};
use crate::state::{Call, Status, require};

#[derive(Clone)]
pub(super) struct Executable {
    /// The id of the context.
    pub(super) context: u64,
    /// The id of the graph whose nodes name its own.
    template: u64,
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
    /// Each node's place and lane, after those that it follows.
    order: Vec<(usize, u64)>,
    /// Launches never overlap.
    last_launch: Clock,
}

/// Places, each after those that it follows. A cycle is invalid.
fn sorted(nodes: &[Node]) -> Status<Vec<usize>> {
    let mut followers = vec![Vec::new(); nodes.len()];
    for (place, node) in nodes.iter().enumerate() {
        node.after.iter().for_each(|&before| followers[before].push(place));
    }
    let mut waiting: Vec<_> = nodes.iter().map(|node| node.after.len()).collect();
    let mut ready: Vec<_> = (0..nodes.len()).filter(|&place| waiting[place] == 0).collect();
    let mut order = Vec::new();
    while let Some(place) = ready.pop() {
        order.push(place);
        for &follower in &followers[place] {
            waiting[follower] -= 1;
            ready.extend((waiting[follower] == 0).then_some(follower));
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
        // A node takes over the lane of one that it follows, unless another already has.
        let mut vacant: Vec<Option<u64>> = vec![None; nodes.len()];
        let mut order = Vec::new();
        for place in sorted(&nodes)? {
            let inherited = nodes[place].after.iter().find_map(|&before| vacant[before].take());
            let lane = inherited.unwrap_or_else(|| self.open_lane(context));
            vacant[place] = Some(lane);
            order.push((place, lane));
        }
        let last_launch = Clock::default();
        let executable = Executable { context, template, nodes, objects, order, last_launch };
        out.set(opaque(self.graphs.executables.insert(executable)))
    }

    pub(crate) fn cuGraphExecDestroy(&mut self, handle: CUgraphExec) -> Status {
        require(!handle.is_null())?;
        let executable = self.graphs.executables.remove(handle.addr());
        let executable = executable.ok_or_else(|| self.stale("an executable graph"))?;
        for (_, lane) in executable.order {
            self.schedule.lanes.entry(lane).and_modify(|lane| lane.closed = true);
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
        let (mut ends, mut end) = (vec![Clock::default(); nodes.len()], start.clone());
        for (place, lane) in order {
            let Node { task, after, .. } = &nodes[place];
            self.follow(lane, &start);
            after.iter().for_each(|&before| self.follow(lane, &ends[before]));
            let work = declared.iter().fold(task.work.clone(), |work, it| it.widen(work));
            ends[place] = self.enqueue(lane, task.label.clone(), work);
            end.join(&ends[place]);
            if matches!(task.work, Work::Host(_)) {
                self.start_host_thread(lane)?;
            }
        }
        self.follow(stream.lane, &end);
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
        let result = if old.len() != new.len() || differ(|a, b| a.after == b.after) {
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
        let (graph, place) = found.ok_or_else(|| self.stale("a node"))?;
        let template = self.template(opaque(graph))?.id;
        let executable = self.executable(handle)?;
        require(executable.template == template)?;
        let node = executable.nodes.get_mut(place).filter(|node| node.task.kind == task.kind);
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
