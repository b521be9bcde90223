//! Graphs that are built node by node, their updates, and user objects.

use std::ffi::c_void;
use std::sync::mpsc;
use std::time::Duration;

use super::*;

fn fill(address: u64, value: u32) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS { dst: address, pitch: 0, value, elementSize: 4, width: 1, height: 1 }
}

fn empty_graph(t: &Harness) -> CUgraph {
    let mut graph = null_mut();
    rules!(t; cuGraphCreate(&mut graph, 0););
    graph
}

/// A graph whose one node writes a word.
pub fn filling_graph(t: &Harness, address: u64, value: u32) -> (CUgraph, CUgraphNode) {
    let (graph, mut node) = (empty_graph(t), null_mut());
    rules!(t; cuGraphAddMemsetNode(&mut node, graph, null(), 0, &fill(address, value), t.primary););
    (graph, node)
}

pub fn executable(t: &Harness, graph: CUgraph) -> CUgraphExec {
    let mut executable = null_mut();
    rules!(t; cuGraphInstantiateWithFlags(&mut executable, graph, 0););
    executable
}

ask_both_drivers! {
    fn edges_join_distinct_nodes_of_one_graph_without_a_cycle(t) {
        let (buffer, mut second, mut len) = (t.zeros(4), null_mut(), 0);
        let ((graph, first), (_, foreign)) =
            (filling_graph(t, buffer, 1), filling_graph(t, buffer, 2));
        let odd = CUDA_MEMSET_NODE_PARAMS { elementSize: 3, ..fill(buffer, 0) };
        let long = CUDA_MEMSET_NODE_PARAMS { width: 2, ..fill(buffer, 0) };
        rules! { t;
            cuGraphCreate(&mut null_mut(), 1) => INVALID_VALUE;
            cuGraphDestroy(null_mut()) => INVALID_VALUE;
            cuGraphExecDestroy(null_mut()) => INVALID_VALUE;
            cuGraphAddMemsetNode(&mut second, graph, null(), 0, &odd, t.primary) => INVALID_VALUE;
            cuGraphAddMemsetNode(&mut second, graph, null(), 0, &long, t.primary) => INVALID_VALUE;
            cuGraphAddEmptyNode(&mut second, graph, null(), 1) => INVALID_VALUE;
            cuGraphAddEmptyNode(&mut second, graph, &foreign, 1) => INVALID_VALUE;
            cuGraphAddEmptyNode(&mut second, graph, [first; 2].as_ptr(), 2) => INVALID_VALUE;
            cuGraphAddEmptyNode(&mut second, graph, &first, 1);
            cuGraphGetNodes(graph, null_mut(), &mut len);
            cuGraphAddDependencies(graph, &first, &first, 1) => INVALID_VALUE;
            cuGraphAddDependencies(graph, &first, &second, 1) => INVALID_VALUE;
            cuGraphInstantiateWithFlags(&mut null_mut(), graph, 1 | 8);
            cuGraphInstantiateWithFlags(&mut null_mut(), graph, 1 | 4) => INVALID_VALUE;
            cuGraphInstantiateWithFlags(&mut null_mut(), graph, 2) => INVALID_VALUE;
            cuGraphInstantiateWithFlags(&mut null_mut(), graph, 64) => INVALID_VALUE;
            cuGraphAddDependencies(graph, &second, &first, 1);
            cuGraphInstantiateWithFlags(&mut null_mut(), graph, 0) => INVALID_VALUE;
            cuGraphLaunch(executable(t, empty_graph(t)), LEGACY);
        }
        t.check("the nodes", len, 2);
    }

    fn an_update_keeps_the_topology_and_spares_earlier_launches(t) {
        let (a, b, stream, mut report) = (t.zeros(4), t.zeros(4), t.stream(), Default::default());
        let ((graph, node), (other, foreign)) = (filling_graph(t, a, 1), filling_graph(t, b, 2));
        let (executable, unlike) = (executable(t, graph), empty_graph(t));
        rules!(t; cuGraphExecUpdate(executable, unlike, &mut report) => UPDATE_FAILURE;);
        t.check("the reason with no node", report.result.0, 2);
        rules! { t;
            cuGraphAddEmptyNode(&mut null_mut(), unlike, null(), 0);
            cuGraphExecUpdate(executable, unlike, &mut report) => UPDATE_FAILURE;
        }
        t.check("the reason with another kind of node", report.result.0, 3);
        rules! { t;
            cuGraphExecMemsetNodeSetParams(executable, foreign, &fill(a, 3), t.primary)
                => INVALID_VALUE;
            cuGraphExecMemsetNodeSetParams(executable, node, &fill(a, 3), t.primary);
            cuGraphLaunch(executable, stream);
            cuGraphExecUpdate(executable, other, &mut report);
            cuGraphDestroy(other);
            cuGraphLaunch(executable, stream);
            cuGraphExecDestroy(executable);
        }
        t.check("the first launch's word", t.word(a), 3);
        t.check("the second launch's word", t.word(b), 2);
    }

    fn a_user_object_lives_until_the_last_launch_has_run(t) {
        unsafe extern "C" fn destroy(sender: *mut c_void) {
            drop(unsafe { Box::<mpsc::Sender<()>>::from_raw(sender.cast()) });
        }
        let ((sender, receiver), mut object) = (mpsc::channel::<()>(), null_mut());
        let (data, stream) = (Box::into_raw(Box::new(sender)).cast(), t.stream());
        let is_gone = |patience| {
            let outcome = receiver.recv_timeout(Duration::from_millis(patience));
            outcome == Err(mpsc::RecvTimeoutError::Disconnected)
        };
        let (graph, _) = filling_graph(t, t.zeros(4), 1);
        rules! { t;
            cuUserObjectCreate(&mut object, data, Some(destroy), 1, 0) => INVALID_VALUE;
            cuUserObjectCreate(&mut object, data, Some(destroy), 0, 1) => INVALID_VALUE;
            cuUserObjectCreate(&mut object, data, Some(destroy), 2, 1);
            cuGraphRetainUserObject(graph, object, 1, 1);
            cuUserObjectRelease(object, 1);
        }
        let (executable, stall) = (executable(t, graph), t.stall(stream));
        rules! { t;
            cuGraphDestroy(graph);
            cuGraphLaunch(executable, stream);
            cuGraphExecDestroy(executable);
        }
        t.check("gone before the launch", is_gone(20), false);
        drop(stall);
        rules!(t; cuStreamSynchronize(stream););
        t.check("gone after it", is_gone(5000), true);
    }
}
