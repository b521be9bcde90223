//! Counts what happens to users' files, with one inotify instance for the whole process.
//!
//! No thread reads the events. They wait in the kernel's queue until a [`Watch`] is asked.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use custrata_driver::sys::process;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

/// It is never closed, as closing an instance blocks for milliseconds.
static INOTIFY: LazyLock<Option<Inotify>> = LazyLock::new(|| {
    let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    Some(Inotify { descriptor, epoch: process::watch(), inodes: Mutex::default() })
});

struct Inotify {
    descriptor: OwnedFd,
    /// Differs in a forked child, which shares the queue and must not take its parent's events.
    epoch: u64,
    /// The events of each [`Watch`], by inotify's watch descriptor. Two watches of one file get the
    /// same descriptor.
    inodes: Mutex<Inodes>,
}

#[derive(Default)]
struct Inodes {
    /// Numbers the events, so that a watch can ignore those from before it began.
    clock: u64,
    /// When the kernel last dropped events.
    overflowed_at: u64,
    by_descriptor: HashMap<i32, Inode>,
}

/// When each kind of event last happened to one file.
#[derive(Default)]
struct Inode {
    watches: usize,
    written_at: u64,
    closed_by_writer_at: u64,
    metadata_changed_at: u64,
}

/// What has happened to a file since its watch began. Other machines' changes do not show.
#[derive(Clone, Copy, Default)]
pub(super) struct Events {
    /// By a system call. A write through a memory map makes no event.
    pub(super) written: bool,
    /// A descriptor or a memory map that could write the file was closed.
    pub(super) closed_by_writer: bool,
    /// It was renamed, linked or unlinked, or given other permissions, times or attributes.
    pub(super) metadata_changed: bool,
}

#[derive(Debug)]
pub(super) struct Watch {
    descriptor: i32,
    began_at: u64,
}

impl Inotify {
    /// `None` in a forked child, where the lock may be held for ever.
    fn lock() -> Option<(&'static OwnedFd, MutexGuard<'static, Inodes>)> {
        let inotify = INOTIFY.as_ref().filter(|inotify| inotify.epoch == process::watch())?;
        Some((&inotify.descriptor, inotify.inodes.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Inodes {
    fn read_events(&mut self, inotify: &OwnedFd) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            self.clock += 1;
            let flags = event.events();
            let time = match self.by_descriptor.get_mut(&event.wd()) {
                _ if flags.contains(ReadFlags::QUEUE_OVERFLOW) => &mut self.overflowed_at,
                Some(inode) if flags.contains(ReadFlags::MODIFY) => &mut inode.written_at,
                Some(inode) if flags.contains(ReadFlags::CLOSE_WRITE) => {
                    &mut inode.closed_by_writer_at
                }
                Some(inode) => &mut inode.metadata_changed_at,
                None => continue,
            };
            *time = self.clock;
        }
    }
}

impl Watch {
    /// `None` if the user's inotify instances or watches are used up.
    pub(super) fn new(file: &File) -> Option<Self> {
        let (inotify, mut inodes) = Inotify::lock()?;
        inodes.read_events(inotify);
        // The file's own name may already stand for another file.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let flags = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE_SELF;
        let descriptor = inotify::add_watch(inotify, path, flags).ok()?;
        inodes.by_descriptor.entry(descriptor).or_default().watches += 1;
        Some(Self { descriptor, began_at: inodes.clock })
    }

    pub(super) fn events(&self) -> Events {
        let Some((inotify, mut inodes)) = Inotify::lock() else { return Events::default() };
        inodes.read_events(inotify);
        let (inode, is_new) = (&inodes.by_descriptor[&self.descriptor], |at| at > self.began_at);
        Events {
            written: is_new(inode.written_at),
            closed_by_writer: is_new(inode.closed_by_writer_at),
            // If events were dropped, a change of metadata may have come with a write.
            metadata_changed: is_new(inode.metadata_changed_at) && !is_new(inodes.overflowed_at),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Some((inotify, mut inodes)) = Inotify::lock() else { return };
        let inode = inodes.by_descriptor.entry(self.descriptor).or_default();
        inode.watches -= 1;
        if inode.watches == 0 {
            inodes.by_descriptor.remove(&self.descriptor);
            // It fails if the kernel has removed the watch, along with the file's last name.
            _ = inotify::remove_watch(inotify, self.descriptor);
            inodes.read_events(inotify);
        }
    }
}
