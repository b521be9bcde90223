//! The stored parts, and passes over them.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{panic, ptr, thread};

use custrata::storage::{OnDevice, Storage, Stored, WorkingSet};
use custrata::{ErrorKind, Result, Stream};
use indicatif::ProgressBar;

use super::source::Tensors;
use super::visit::{self, Expected, Visitor};

pub struct Part {
    pub stored: Stored<u8>,
    salt: u32,
    checksum: Option<u64>,
    /// How often the part has been written. This changes only under a unique guard.
    writes: AtomicU8,
}

impl Part {
    /// Stores the next bytes of `tensors`, or else the pattern of `salt`.
    pub fn new(
        storage: &Storage,
        stream: &Stream,
        len: usize,
        salt: u32,
        mut tensors: Option<&mut Tensors>,
    ) -> Result<Self> {
        let mut checksum = None;
        let mut fill = |bytes: &mut [u8]| {
            match &mut tensors {
                Some(tensors) => {
                    tensors.fill(bytes)?;
                    checksum = Some(visit::checksum(salt, bytes));
                }
                None => visit::fill(salt, bytes),
            }
            Ok(())
        };
        let stored = match storage.insert_with(len, &mut fill) {
            // With no room on the host, the part can still start on the device.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let mut buffer = stream.alloc(len)?;
                let mut bytes = vec![0; len];
                fill(&mut bytes)?;
                stream.copy_from_host(&bytes, &mut buffer)?;
                storage.adopt(buffer)?
            }
            outcome => outcome?,
        };
        if let Some(tensors) = tensors {
            stored.set_element_type(Some(tensors.element_type));
        }
        Ok(Self { stored, salt, checksum, writes: AtomicU8::new(0) })
    }

    /// Returns what the part should hold now, and counts `writes` further writes.
    fn expected(&self, writes: u8) -> Expected {
        let writes = self.writes.fetch_add(writes, Ordering::Relaxed);
        Expected { salt: self.salt, writes, checksum: self.checksum }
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
    /// Divides the sets among the visitors, runs each on a thread, and waits for the GPU.
    pub fn run(self, sets: &[&[&Part]], visitors: &mut [Visitor]) -> Result<()> {
        let count = visitors.len();
        thread::scope(|scope| {
            let threads = visitors.iter_mut().enumerate().map(|(first, visitor)| {
                let share: Vec<_> = sets.iter().copied().skip(first).step_by(count).collect();
                thread::Builder::new().spawn_scoped(scope, move || self.visit(&share, visitor))
            });
            Vec::from_iter(threads)
                .into_iter()
                .try_for_each(|thread| thread?.join().unwrap_or_else(|it| panic::resume_unwind(it)))
        })
    }

    fn visit(self, sets: &[&[&Part]], visitor: &mut Visitor) -> Result<()> {
        let stream = &visitor.stream.clone();
        if self.writes {
            self.acquire_each(sets, Stored::unique, stream, |set, mut guards| {
                visitor.check_and_increase(&mut guards, set.iter().map(|part| part.expected(1)))
            })?;
        } else {
            self.acquire_each(sets, Stored::shared, stream, |set, guards| {
                visitor.check(&guards, set.iter().map(|part| part.expected(0)))
            })?;
        }
        stream.synchronize()
    }

    fn acquire_each<W: WorkingSet<OnDevice>>(
        self,
        sets: &[&[&Part]],
        want: fn(&Stored<u8>) -> W,
        stream: &Stream,
        mut work: impl FnMut(&[&Part], Vec<W::Guards>) -> Result<()>,
    ) -> Result<()> {
        let wanted = |set: &&[&Part]| Vec::from_iter(set.iter().map(|part| want(&part.stored)));
        let hinted = sets.iter().filter(|_| self.has_hints).map(wanted);
        let mut scan = self.storage.scan_sets(hinted, stream);
        for set in sets {
            let guards = match scan.next() {
                Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => Err(error),
                Some(Ok(guards)) => Ok(guards),
                // A scan does not wait for room that other threads hold.
                _ => self.storage.acquire(wanted(set), stream).wait_timeout(Duration::MAX),
            };
            work(set, guards?)?;
            self.progress.inc(set.len() as u64);
        }
        Ok(())
    }
}

/// Takes `len` accesses at a time as a set, in which a part that is repeated comes once.
pub fn into_sets<'a>(accesses: &'a mut [&'a Part], len: usize) -> Vec<&'a [&'a Part]> {
    let distinct = |set: &'a mut [&'a Part]| {
        set.sort_unstable_by_key(|&part| ptr::from_ref(part));
        let mut kept = 0;
        for next in 1..set.len() {
            kept += usize::from(!ptr::eq(set[kept], set[next]));
            set[kept] = set[next];
        }
        &set[..=kept]
    };
    accesses.chunks_mut(len).map(distinct).collect()
}
