//! Graphs built node by node, and updates of single nodes.

use std::{fmt, ptr};

use super::handles::Template;
use super::operation::{NodeKind, Operation};
use super::plan::{Nodes, Plan};
use super::{Graph, GraphSource, Recording};
use crate::base::handle::Raw;
use crate::core::tracking::Pending;
use crate::{
    Arg, ArgList, Error, ErrorKind, Function, LaunchConfig, Pod, Result, Stream, View, ViewMut,
};

/// Builds a [`Graph`] node by node.
///
/// A node runs after the nodes that it is given as `after`, and after every earlier node whose
/// buffers conflict with its own. Work of no size becomes an empty node. After an error, the
/// builder is as it was.
///
/// A launch node is a plain launch on all the device's SMs, so a cooperative launch, a `cluster`
/// option and an early start are `Unsupported`; capture those instead. The edges are fixed, so
/// [`Graph::set_launch`] and its kin refuse a buffer that would race with another node.
#[must_use]
pub struct GraphBuilder {
    source: GraphSource,
    recording: Recording,
}

/// A node of one [`GraphBuilder`], and of the graph that it builds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    plan: u64,
    step: usize,
    kind: NodeKind,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Node {
    fn step_in(self, plan: &Plan) -> Result<usize> {
        if self.plan == plan.id {
            return Ok(self.step);
        }
        Err(invalid(format!(
            "node {} is of another graph, or from before `update`; use this graph's own nodes",
            self.step
        )))
    }
}

impl Stream {
    /// Starts an explicit graph for this stream's context.
    pub fn graph_builder(&self) -> Result<GraphBuilder> {
        self.forbid_in_capture("another graph", "submit its work to this stream")?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        self.context().call(|driver| unsafe { driver.cuGraphCreate(&raw mut raw, 0) })?;
        // SAFETY: the graph is new, and ours.
        let template = unsafe { Template::new(self.context(), raw) };
        Ok(GraphBuilder {
            source: GraphSource { stream: self.clone(), temporaries: None },
            recording: Recording { template, plan: Plan::new(), prerequisites: Pending::new() },
        })
    }
}

impl GraphBuilder {
    /// Adds a node that does nothing but gather dependencies.
    pub fn empty(&mut self, after: &[Node]) -> Result<Node> {
        self.add(after, Operation::empty())
    }

    /// Adds a [`Stream::launch`].
    ///
    /// # Safety
    /// As for [`Stream::launch`], at every replay.
    pub unsafe fn launch<'a, M>(
        &mut self,
        after: &[Node],
        function: &'a Function,
        config: impl Into<LaunchConfig>,
        arguments: impl Arg<'a, M>,
    ) -> Result<Node> {
        let stream = self.source.stream.clone();
        stream.place_tables_for_graph(ArgList::new().push(arguments), |placed| {
            self.add(after, Operation::launch(function, config.into(), placed)?)
        })
    }

    /// Adds a [`Stream::copy`].
    pub fn copy<T: Pod>(
        &mut self,
        after: &[Node],
        from: &impl View<Element = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<Node> {
        self.add(after, Operation::copy(from.as_slice(), to.as_slice_mut())?)
    }

    /// Adds a [`Stream::fill`], whose value must repeat a word of up to 4 bytes.
    pub fn fill<T: Pod>(
        &mut self,
        after: &[Node],
        target: &mut impl ViewMut<Element = T>,
        value: T,
    ) -> Result<Node> {
        self.add(after, Operation::fill(target.as_slice_mut(), value)?)
    }

    /// Makes the graph ready to replay.
    pub fn build(self) -> Result<Graph> {
        Graph::new(self.source, self.recording)
    }

    fn add(&mut self, after: &[Node], operation: Operation<'_>) -> Result<Node> {
        let (context, Recording { template, plan, .. }) =
            (self.source.stream.context(), &mut self.recording);
        let given = after.iter().map(|node| node.step_in(plan)).collect::<Result<Vec<_>>>()?;
        let uses = operation.uses(context)?;
        let after = plan.order(&given, uses);
        // SAFETY: the template is ours alone, and the plan lists its nodes.
        let node = unsafe { operation.add_to(context, template.raw(), &plan.nodes(&after)) }?;
        let step = plan.push(after, Nodes::from([Raw::new(node)]), uses);
        Ok(Node { plan: plan.id, step, kind: operation.kind() })
    }
}

impl fmt::Debug for GraphBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphBuilder({:?})", self.source.stream.context())
    }
}

/// Updates of single nodes, for later replays. Dependencies stay as they are, so a buffer that
/// would make the node race with another is refused as [`InvalidInput`](ErrorKind::InvalidInput).
impl Graph {
    /// Replaces the kernel, shape and arguments of a launch node.
    ///
    /// # Safety
    /// As for [`Stream::launch`], at every replay.
    pub unsafe fn set_launch<'a, M>(
        &mut self,
        node: Node,
        function: &'a Function,
        config: impl Into<LaunchConfig>,
        arguments: impl Arg<'a, M>,
    ) -> Result<()> {
        let stream = self.source.stream.clone();
        stream.place_tables_for_graph(ArgList::new().push(arguments), |placed| {
            self.set(node, Operation::launch(function, config.into(), placed)?)
        })
    }

    /// Replaces the buffers of a copy node with others of the same kinds of memory.
    pub fn set_copy<T: Pod>(
        &mut self,
        node: Node,
        from: &impl View<Element = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        self.set(node, Operation::copy(from.as_slice(), to.as_slice_mut())?)
    }

    /// Replaces the buffer and the value of a fill node.
    pub fn set_fill<T: Pod>(
        &mut self,
        node: Node,
        target: &mut impl ViewMut<Element = T>,
        value: T,
    ) -> Result<()> {
        self.set(node, Operation::fill(target.as_slice_mut(), value)?)
    }

    fn set(&mut self, node: Node, operation: Operation<'_>) -> Result<()> {
        let (context, plan) = (self.source.stream.context(), &mut self.plan);
        let (step, uses) = (node.step_in(plan)?, operation.uses(context)?);
        if node.kind != operation.kind() {
            return Err(invalid(format!(
                "node {step} is of kind {:?} and cannot become {:?} (work of no size is Empty); \
                 build another graph",
                node.kind,
                operation.kind()
            )));
        }
        if let Some(racing_step) = plan.racing_step(step, uses) {
            return Err(invalid(format!(
                "node {step} would race with node {racing_step} for a buffer; build the graph with a \
                 dependency between them"
            )));
        }
        let executable = self.executable.as_ref().map_err(Error::clone)?;
        for node in plan.nodes(&[step]) {
            // SAFETY: `&mut self` keeps replays out, and the plan lists the template's nodes.
            unsafe { operation.replace(context, executable.raw(), node.get()) }?;
        }
        plan.set_uses(step, uses);
        Ok(())
    }
}
