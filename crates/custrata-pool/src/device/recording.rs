//! Writing allocations and frees to a trace, one event a line.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::fs::{File, TryLockError};
use std::io::{self, Read as _, Write as _};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Arc, OnceLock, Weak};

use custrata_driver::plumbing::Block;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::sys::setting::{self, Variable};
use custrata_driver::{Driver, Error, ErrorKind, Result};

use super::{DevicePool, Pool};

const VARIABLE: &str = "CUSTRATA_TRACE";
/// [`DevicePool::record_trace`] buffers this much for each write.
const BATCH_BYTES: usize = 64 << 10;
/// In characters. Even when all are escaped, the line is short enough to replay.
const LONGEST_LABEL: usize = 4096;

/// A trace that is being recorded. Dropping it ends the trace, and only logs a failure to write.
#[must_use = "the recording ends when this is dropped"]
pub struct TraceRecording {
    pool: Weak<Pool>,
    recorder: Arc<Recorder>,
    driver: Driver,
}

impl DevicePool {
    /// Records the pool's allocations and frees in a file, which `custrata replay` reads.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] if another recording has the file, and [`ErrorKind::InvalidInput`] if
    /// the file holds anything but an earlier trace.
    pub fn record_trace(&self, path: impl AsRef<Path>) -> Result<TraceRecording> {
        let pool = self.pool.enter()?;
        let recorder = Arc::new(Recorder::create(&setting::path(path)?, BATCH_BYTES)?);
        pool.hooks.add_recorder(recorder.clone());
        let driver = self.context().driver().clone();
        Ok(TraceRecording { pool: Arc::downgrade(&self.pool), recorder, driver })
    }
}

impl TraceRecording {
    /// Ends the trace, and says whether all of it was written.
    pub fn finish(self) -> Result<()> {
        self.end()
    }

    fn end(&self) -> Result<()> {
        // A forked child leaves its parent's file alone.
        if !self.driver.is_usable() {
            return Ok(());
        }
        if let Some(pool) = self.pool.upgrade() {
            pool.hooks.remove_recorder(&self.recorder);
        }
        let mut trace = self.recorder.0.lock();
        trace.flush();
        trace.outcome.clone()
    }
}

impl Drop for TraceRecording {
    fn drop(&mut self) {
        _ = self.end();
    }
}

impl fmt::Debug for TraceRecording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceRecording").finish_non_exhaustive()
    }
}

/// The one recorder of all the process's pools, if the variable asks for it. It writes each event
/// at once, as nothing tells it when the process ends. If another process has the file, this
/// process's id is added to the name.
pub(super) fn from_environment() -> Result<Option<Arc<Recorder>>> {
    static RECORDER: OnceLock<Result<Arc<Recorder>>> = OnceLock::new();
    let Some(mut path) = Variable::get(VARIABLE).path()? else {
        return Ok(None);
    };
    let create = || match Recorder::create(path.as_ref(), 0) {
        Err(error) if error.kind() == ErrorKind::Busy => {
            path.as_mut_os_string().push(format!(".{}", process::id()));
            Recorder::create(path.as_ref(), 0).map(Arc::new)
        }
        other => other.map(Arc::new),
    };
    let named = |error: Error| Error::new(error.kind(), format!("{VARIABLE}: {error}"));
    RECORDER.get_or_init(create).clone().map(Some).map_err(named)
}

pub(super) struct Recorder(Mutex<TraceFile>);

struct TraceFile {
    path: PathBuf,
    file: File,
    unwritten: String,
    batch_bytes: usize,
    /// The length of the file, which ends in a whole line.
    written_bytes: u64,
    /// After a failure nothing more is written, so that the file has no gap.
    outcome: Result<()>,
    allocations: u64,
    /// The number and the stream of each live block, by its pool and address.
    live: HashMap<(usize, u64), (u64, usize)>,
    /// Streams are numbered as they appear.
    streams: HashMap<u64, usize>,
}

fn failure(path: &Path, cause: &io::Error) -> Error {
    let message = format!("cannot write the trace {path:?}: {cause}; choose another place");
    Error::new(ErrorKind::Io, message)
}

impl Recorder {
    fn create(path: &Path, batch_bytes: usize) -> Result<Self> {
        let failed = |cause| failure(path, &cause);
        let file = File::options().append(true).create(true).open(path).map_err(failed)?;
        // A file system that has no locks still gets its trace.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let message =
                format!("a trace is already being written to {path:?}; name another file");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        if file.metadata().map_err(failed)?.is_file() {
            let mut start = Vec::new();
            File::open(path).and_then(|it| it.take(2).read_to_end(&mut start)).map_err(failed)?;
            if !matches!(start[..], [] | [b'+', b'0'..=b'9']) {
                let message =
                    format!("{path:?} exists and is no trace; delete it, or name another file");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            file.set_len(0).map_err(failed)?;
        }
        Ok(Self(Mutex::new(TraceFile {
            path: path.to_owned(),
            file,
            unwritten: String::new(),
            batch_bytes,
            written_bytes: 0,
            outcome: Ok(()),
            allocations: 0,
            live: HashMap::new(),
            streams: HashMap::new(),
        })))
    }

    pub(super) fn allocated(&self, pool: &Pool, block: &Block, stream: u64, label: &str) {
        let trace = &mut *self.0.lock();
        let stream = trace.stream_number(stream);
        trace.live.insert(key(pool, block), (trace.allocations, stream));
        trace.allocations += 1;
        trace.write(format_args!("+{}", block.bytes), (stream != 0).then_some(stream), label);
    }

    /// Records a free, unless the block is older than the recording.
    pub(super) fn freed(&self, pool: &Pool, block: &Block, stream: u64) {
        let mut trace = self.0.lock();
        if let Some((number, own)) = trace.live.remove(&key(pool, block)) {
            // A free that names no stream is replayed on the block's own.
            let stream = Some(trace.stream_number(stream)).filter(|&it| (it, own) != (0, 0));
            trace.write(format_args!("-{number}"), stream, "");
        }
    }
}

/// Names a block by its pool too, as two drivers can hand out the same address.
fn key(pool: &Pool, block: &Block) -> (usize, u64) {
    (std::ptr::from_ref(pool).addr(), block.address)
}

impl TraceFile {
    fn stream_number(&mut self, id: u64) -> usize {
        let next = self.streams.len();
        *self.streams.entry(id).or_insert(next)
    }

    fn write(&mut self, event: fmt::Arguments<'_>, stream: Option<usize>, label: &str) {
        let line = &mut self.unwritten;
        _ = match stream {
            None => write!(line, "{event}"),
            Some(stream) => write!(line, "{event} s{stream}"),
        };
        if !label.is_empty() {
            line.push_str(" #");
        }
        for letter in label.chars().take(LONGEST_LABEL) {
            if letter == '\\' || letter.is_control() {
                line.extend(letter.escape_default());
            } else {
                line.push(letter);
            }
        }
        line.push('\n');
        if line.len() > self.batch_bytes {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.outcome.is_ok() {
            match self.file.write_all(self.unwritten.as_bytes()) {
                Ok(()) => self.written_bytes += self.unwritten.len() as u64,
                Err(cause) => {
                    // Part of a line would replay as a smaller allocation.
                    _ = self.file.set_len(self.written_bytes);
                    let error = failure(&self.path, &cause);
                    tracing::warn!(%error, "the trace ends early");
                    self.outcome = Err(error);
                }
            }
        }
        self.unwritten.clear();
    }
}
