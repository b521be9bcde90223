//! The profiler that the environment asks for, which reports when its runtimes or the process end.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use custrata_driver::plumbing::sync::Mutex;

use super::{Profiler, ProfilerBuilder};
use crate::sys::process;
use crate::{ErrorKind, Result};

/// Exit waits this long for the reports, whose locks the exiting thread itself may hold.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Runtimes of one context share its session.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());
/// The timeline files that this process has taken, each locked against other processes.
static TIMELINES: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

/// What a session writes at its end.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Outputs {
    pub(crate) table: bool,
    pub(crate) timeline: Option<PathBuf>,
}

pub(crate) struct Session {
    profiler: Profiler,
    /// The outputs still to write. `report` empties this.
    outputs: Mutex<Outputs>,
    /// The process's fork epoch. A forked child has another, and reports nothing.
    epoch: u64,
}

impl Session {
    /// The context's session, which is started if there is none. `None` if the program has a
    /// profiler of its own, since the program beats the environment.
    pub(crate) fn join(builder: ProfilerBuilder, outputs: Outputs) -> Result<Option<Arc<Self>>> {
        // Exit handlers run in reverse order. Register ours again, so that it runs before the one
        // that the most recently loaded driver registered.
        process::at_exit(report_at_exit);
        let mut sessions = SESSIONS.lock();
        sessions.retain(|session| session.strong_count() > 0);
        let mut known = sessions.iter().filter_map(Weak::upgrade);
        if let Some(session) = known.find(|session| *session.profiler.context() == builder.context)
        {
            return Ok(Some(session));
        }
        let profiler = match builder.start() {
            Err(error) if error.kind() == ErrorKind::Busy => return Ok(None),
            started => started?,
        };
        let device = profiler.context().device().ordinal();
        let timeline = outputs.timeline.map(|asked| take_timeline(&asked, device));
        // A bad path is better found now than after the run.
        timeline.iter().try_for_each(|path| profiler.report().save_timeline(path))?;
        let outputs = Mutex::new(Outputs { timeline, ..outputs });
        let session = Arc::new(Self { profiler, outputs, epoch: process::watch() });
        sessions.push(Arc::downgrade(&session));
        Ok(Some(session))
    }

    fn report(&self) {
        if self.epoch != process::watch() {
            return;
        }
        // The lock is held throughout, so that exit waits for another thread's report.
        let mut outputs = self.outputs.lock();
        let Outputs { table, timeline } = std::mem::take(&mut *outputs);
        let report = self.profiler.report();
        if table {
            // In one write, as several processes may share standard error.
            let device = self.profiler.context().device();
            let mut text = format!("custrata: profile of {device:?}\n{report}");
            if let count @ 1.. = self.profiler.collector.unfinished() {
                text += &format!(
                    "{count} more had not finished; shut the runtime down to wait for them\n"
                );
            }
            _ = io::stderr().write_all(text.as_bytes());
        }
        if let Some(Err(error)) = timeline.map(|path| report.save_timeline(path)) {
            _ = writeln!(io::stderr(), "custrata: {error}");
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.report();
    }
}

extern "C" fn report_at_exit() {
    // In a forked child, the lock may be held for ever.
    let Some(mut sessions) = SESSIONS.try_lock() else { return };
    let mut living = Vec::from_iter(sessions.drain(..).filter_map(|session| session.upgrade()));
    living.retain(|session| session.epoch == process::watch());
    if living.is_empty() {
        return;
    }
    // Report on another thread, since this one's thread-locals have been destroyed.
    let (running, ended) = mpsc::channel::<()>();
    _ = thread::Builder::new().spawn(move || {
        living.iter().for_each(|session| session.report());
        drop(running);
    });
    _ = ended.recv_timeout(EXIT_TIMEOUT);
}

/// The first of `run.json`, `run-2.json` and so on that no other running process has taken.
fn take_timeline(asked: &Path, device: usize) -> PathBuf {
    let mut taken = TIMELINES.lock();
    let mut number = 1;
    loop {
        let path = timeline_name(asked, number, device);
        // A pipe or a terminal is shared, and a bad path fails when it is written.
        if taken.contains_key(&path) || path.exists() && !path.is_file() {
            return path;
        }
        let Ok(file) = File::options().append(true).create(true).open(&path) else { return path };
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            number += 1;
            continue;
        }
        if number > 1 {
            let note = format!("custrata: another process has {asked:?}; writing {path:?}\n");
            _ = io::stderr().write_all(note.as_bytes());
        }
        taken.insert(path.clone(), file);
        return path;
    }
}

fn timeline_name(asked: &Path, number: u64, device: usize) -> PathBuf {
    let mut path = asked.to_owned();
    if number > 1 {
        let mut name = asked.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}"));
        path =
            asked.with_file_name(name).with_added_extension(asked.extension().unwrap_or_default());
    }
    if device > 0 {
        path.add_extension(device.to_string());
    }
    path
}
