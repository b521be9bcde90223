//! Graphs: work that is recorded once and replayed with one call.

mod capture;
mod explicit;
mod handles;
mod operation;
mod plan;
mod temporaries;

pub(crate) mod exports {
    pub use super::Graph;
    pub use super::explicit::{GraphBuilder, Node};
    pub use super::temporaries::Temporaries;
}

use std::fmt;
use std::sync::Arc;

use self::handles::{Executable, Template};
use self::plan::Plan;
use self::temporaries::Temporaries;
use crate::core::observe::Work;
use crate::core::tracking::{Access, Pending, ReplayGuard, Use};
use crate::{Arg, ArgList, Context, Error, ErrorKind, Result, Stream, ViewMut};

/// Recorded work, from [`Stream::capture`] or a [`GraphBuilder`](crate::GraphBuilder), which
/// [`Stream::replay`] submits for far less than its launches would cost.
///
/// It keeps its buffers and modules alive without borrowing them. Between replays, fill its
/// inputs and read its results as usual.
pub struct Graph {
    /// An error after a failed update, which may have changed the executable in part.
    executable: Result<Executable>,
    /// The driver needs the template for updates of single nodes.
    template: Template,
    plan: Plan,
    source: GraphSource,
}

/// Where a graph's captures take their context and their memory from.
struct GraphSource {
    stream: Stream,
    temporaries: Option<Temporaries>,
}

/// A graph that cannot run yet.
struct Recording {
    template: Template,
    plan: Plan,
    /// Work that replays wait for, besides the other uses of their buffers.
    prerequisites: Pending,
}

fn ended() -> Error {
    let message = "this stream's capture has ended; use it only within the capture's closure";
    Error::new(ErrorKind::NotAllowed, message)
}

impl GraphSource {
    fn capture(self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let recording = self.record(work)?;
        Graph::new(self, recording)
    }
}

impl Graph {
    fn new(
        source: GraphSource,
        Recording { template, plan, prerequisites }: Recording,
    ) -> Result<Self> {
        let executable = template.instantiate()?;
        executable.0.resource().inherit(prerequisites);
        Ok(Self { executable: Ok(executable), template, plan, source })
    }

    /// The context whose streams can replay it.
    pub fn context(&self) -> &Context {
        self.source.stream.context()
    }

    /// Replaces the graph's work with a new capture. Replays already submitted are not affected.
    ///
    /// If only arguments, buffers and launch shapes differ, the driver's graph is updated in
    /// place; otherwise it is made anew. The closure allocates as in the first capture.
    ///
    /// The graph releases the buffers that it no longer uses, and its earlier nodes become invalid.
    ///
    /// # Errors
    /// If the capture fails, the graph is as it was. If the driver then fails, replays give that
    /// error until an update succeeds.
    pub fn update(&mut self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let Recording { template, plan, prerequisites } = self.source.record(work)?;
        if !self.executable.as_mut().is_ok_and(|old| old.update(&template).is_ok()) {
            self.executable = template.instantiate();
        }
        std::mem::replace(&mut self.template, template).destroy();
        self.plan = plan;
        self.executable.as_ref().map_err(Error::clone)?.0.resource().inherit(prerequisites);
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} resources in {:?})", self.plan.resources().count(), self.context())
    }
}

impl Stream {
    /// Runs a graph, as one submission that reads and writes all that its work does. It is ordered
    /// against other threads' replays, copies and launches too.
    ///
    /// Any stream of the graph's context will do. Memory of another context needs peer access at
    /// each replay.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) while the host has a view of one of its buffers.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.forbid_in_capture("a replay", "run the graph's closure on this stream")?;
        self.replay_using(graph, None)
    }

    /// Runs a graph on buffers that it did not capture, and that its kernels reach through `table`.
    ///
    /// The start of `table` first gets what a [`Table`](crate::Table) of `contents` holds: for
    /// `&pages` their addresses, and for `(pages.len(), &pages)` their number before those. The
    /// replay is ordered like a launch with `contents`, and the graph does not keep them.
    /// [`Indirect`](crate::Indirect) contents are declared without being written.
    ///
    /// `table` keeps the addresses afterwards, though the buffers may be gone. So a graph whose
    /// kernels follow them must be replayed in this way each time; its launches vouch for that.
    ///
    /// # Errors
    /// As [`Stream::replay`]. [`OutOfBounds`](ErrorKind::OutOfBounds) if `table` is too
    /// short.
    pub fn replay_with<'a, M>(
        &self,
        graph: &Graph,
        table: &mut impl ViewMut<Element = u64>,
        contents: impl Arg<'a, M>,
    ) -> Result<()> {
        self.forbid_in_capture("a replay", "run the graph's closure on this stream")?;
        let mut list = ArgList::new();
        self.write_table(list.push(contents), table.as_slice_mut())?;
        // The graph may reach the table, too, only through a pointer.
        let mut declared = ArgList::new();
        self.replay_using(graph, Some(declared.push((&list, table.as_slice()))))
    }

    fn replay_using(&self, graph: &Graph, list: Option<&ArgList<'_>>) -> Result<()> {
        let declared = list.map_or(&[][..], ArgList::uses);
        let _entered = self.context().enter()?;
        let executable = graph.executable.as_ref().map_err(Error::clone)?;
        let mut guards = vec![executable.0.lock(Access::Write)?];
        let mut uses = vec![Use { resource: executable.0.resource(), access: Access::Write }];
        // Declared buffers may be in this graph or another. Merge the two sorted lists, so that
        // each replay lock is taken once and in lock order.
        let (mut to_lock, mut borrowed) =
            (Use::in_lock_order(declared).into_iter().peekable(), Vec::new());
        for (graph_ref, access) in graph.plan.resources() {
            let resource = graph_ref.resource();
            let order = |used: &Use<'_>| Arc::as_ptr(used.resource).cmp(&Arc::as_ptr(resource));
            while let Some(earlier) = to_lock.next_if(|used| order(used).is_lt()) {
                borrowed.extend(earlier.lock_replay());
            }
            let same = to_lock.next_if(|used| order(used).is_eq());
            guards.push(graph_ref.lock(same.map_or(access, |used| used.access.max(access)))?);
            uses.push(Use { resource, access });
        }
        borrowed.extend(to_lock.filter_map(Use::lock_replay));
        uses.extend_from_slice(declared);
        let outcome = self.submit_unlocked(&uses, |driver, raw| {
            // SAFETY: the uses keep the executable and all that it refers to alive, and its replay
            // lock keeps other threads from it.
            let launch = || unsafe { driver.cuGraphLaunch(executable.raw(), raw) };
            let launch = || list.map_or_else(launch, |list| list.declaring(driver, launch));
            self.watched(|| Work::Replay, raw, launch)
        });
        guards.into_iter().for_each(ReplayGuard::finish);
        outcome?
    }
}
