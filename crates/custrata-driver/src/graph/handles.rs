//! The driver's two graph objects.

use std::sync::Arc;
use std::{mem, ptr};

use custrata_sys::{CUgraph, CUgraph_st, CUgraphExec, CUgraphExecUpdateResultInfo};

use crate::base::handle::Raw;
use crate::core::tracking::{Block, GraphRef, Owner, Pending, Resource};
use crate::{Context, Result};

/// Nodes and edges, which cannot run.
pub(super) struct Template {
    context: Context,
    raw: Raw<CUgraph_st>,
}

impl Template {
    /// # Safety
    /// `raw` is a graph that nothing else destroys.
    pub(super) unsafe fn new(context: &Context, raw: CUgraph) -> Self {
        Self { context: context.clone(), raw: Raw::new(raw) }
    }

    pub(super) fn raw(&self) -> CUgraph {
        self.raw.get()
    }

    /// Destroys the graph on this thread, where a drop leaves it to the cleanup thread.
    /// compute-sanitizer crashes if that thread does it beside the replay that follows an update.
    pub(super) fn destroy(mut self) {
        let raw = mem::replace(&mut self.raw, Raw::new(ptr::null_mut()));
        // SAFETY: nothing else refers to the graph, and executables do not need it.
        self.context.destroy_now(|driver| unsafe { driver.cuGraphDestroy(raw.get()) });
    }

    pub(super) fn instantiate(&self) -> Result<Executable> {
        let mut raw = ptr::null_mut();
        // SAFETY: the graph is alive, and the pointer is to a live local.
        self.context.call_relaxed(|driver| unsafe {
            driver.cuGraphInstantiateWithFlags(&raw mut raw, self.raw(), 0)
        })?;
        let owner = Arc::new(ExecutableOwner(self.context.clone()));
        let block = Block::new(0, 0, raw.expose_provenance() as u64);
        // SAFETY: the executable was just made, and is unused.
        Ok(Executable(GraphRef::new(&unsafe { Resource::new(owner, block, Pending::new()) })))
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        let raw = self.raw;
        if raw.get().is_null() {
            return;
        }
        // SAFETY: nothing else refers to the graph, and executables do not need it.
        self.context.destroy_later(move |driver| unsafe { driver.cuGraphDestroy(raw.get()) });
    }
}

/// The driver's executable graph. A replay counts as a write of it, so its replay lock gives the
/// exclusion that the driver requires.
pub(super) struct Executable(pub(super) GraphRef);

impl Executable {
    pub(super) fn raw(&self) -> CUgraphExec {
        handle(self.0.resource().block())
    }

    /// Takes the template's arguments. It fails if the shapes differ.
    pub(super) fn update(&mut self, template: &Template) -> Result<()> {
        let mut details = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both graphs are alive and unshared, and the pointer is to a live local.
        template.context.call_relaxed(|driver| unsafe {
            driver.cuGraphExecUpdate(self.raw(), template.raw(), &raw mut details)
        })
    }
}

fn handle(block: &Block) -> CUgraphExec {
    ptr::with_exposed_provenance_mut(block.token as usize)
}

struct ExecutableOwner(Context);

// SAFETY: an executable is destroyed only after its replays, and only its own context reaches it.
unsafe impl Owner for ExecutableOwner {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        // SAFETY: the token is an executable, whose replays are done by then.
        self.0.destroy_after(pending, move |d| unsafe { d.cuGraphExecDestroy(handle(&block)) });
    }
}
