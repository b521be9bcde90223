//! The stored parts, and passes over them.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{panic, thread};

use custrata::storage::{OnDevice, Storage, Stored, WorkingSet};
use custrata::{ErrorKind, Result, Stream, View, ViewMut};
use indicatif::ProgressBar;

use super::visit::{self, Expected, Visitor};

pub struct Part {
    pub stored: Stored<u8>,
    salt: u32,
    /// Changed only under a unique guard.
    writes: AtomicU8,
}

impl Part {
    pub fn new(storage: &Storage, stream: &Stream, len: usize, salt: u32) -> Result<Self> {
        let fill = |bytes: &mut [u8]| {
            visit::fill(salt, bytes);
            Ok(())
        };
        let stored = match storage.insert_with(len, fill) {
            // With no room on the host, it can still start on the device.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let mut buffer = stream.alloc(len)?;
                let mut bytes = vec![0; len];
                visit::fill(salt, &mut bytes);
                stream.copy_from_host(&bytes, &mut buffer)?;
                storage.adopt(buffer)?
            }
            outcome => outcome?,
        };
        Ok(Self { stored, salt, writes: AtomicU8::new(0) })
    }

    /// What it holds before `writes` more.
    fn expected(&self, writes: u8) -> Expected {
        Expected { salt: self.salt, writes: self.writes.fetch_add(writes, Ordering::Relaxed) }
    }
}

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub storage: &'a Storage,
    pub progress: &'a ProgressBar,
    pub writes: bool,
    pub has_hints: bool,
}

impl Pass<'_> {
    /// Deals the accesses out to the visitors, a thread each, and waits for the GPU.
    pub fn run(self, accesses: &[&Part], visitors: &mut [Visitor]) -> Result<()> {
        let count = visitors.len();
        thread::scope(|scope| {
            let threads = visitors.iter_mut().enumerate().map(|(first, visitor)| {
                let share: Vec<_> = accesses.iter().copied().skip(first).step_by(count).collect();
                thread::Builder::new().spawn_scoped(scope, move || self.visit(&share, visitor))
            });
            Vec::from_iter(threads)
                .into_iter()
                .try_for_each(|thread| thread?.join().unwrap_or_else(|it| panic::resume_unwind(it)))
        })
    }

    fn visit(self, parts: &[&Part], visitor: &mut Visitor) -> Result<()> {
        let stream = &visitor.stream.clone();
        let hinted = parts.iter().filter(|_| self.has_hints).map(|part| &part.stored);
        if self.writes {
            let mut scan = self.storage.scan_mut(hinted, stream);
            for part in parts {
                let mut guard = self.guard(scan.next(), part.stored.unique(), stream)?;
                visitor.check_and_increase(guard.as_slice_mut(), part.expected(1))?;
            }
        } else {
            let mut scan = self.storage.scan(hinted, stream);
            for part in parts {
                let guard = self.guard(scan.next(), part.stored.shared(), stream)?;
                visitor.check(guard.as_slice(), part.expected(0))?;
            }
        }
        stream.synchronize()
    }

    /// The scan's guard if it has one. It does not wait for room that other threads hold.
    fn guard<W: WorkingSet<OnDevice>>(
        self,
        scanned: Option<Result<W::Guards>>,
        part: W,
        stream: &Stream,
    ) -> Result<W::Guards> {
        self.progress.inc(1);
        let found_room =
            |it: &Result<_>| !matches!(it, Err(e) if e.kind() == ErrorKind::OutOfMemory);
        let wait = || self.storage.acquire(part, stream).wait_timeout(Duration::MAX);
        scanned.filter(found_room).unwrap_or_else(wait)
    }
}
