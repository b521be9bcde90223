//! The one error type of this crate and those above it.

use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use custrata_sys::{CUresult, CallError, LoadError};

use crate::info;

/// A result with custrata's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and what to do about it.
///
/// Branch on [`kind`](Self::kind). Where there are figures to act on, [`detail`](Self::detail)
/// gives them as a typed value.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, Box<dyn StdError + Send + Sync>)>);

/// The sorts of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No usable driver was found. The detail is a [`LoadError`].
    NoDriver,
    /// The device or the driver lacks the feature.
    Unsupported,
    /// There is no room, in the hardware or under a limit. Nothing was harmed.
    OutOfMemory,
    /// GPU work faulted. The context is lost, and every later call reports this first fault.
    DeviceFault,
    /// Handles of different contexts or drivers were used together.
    ContextMismatch,
    /// A source and its destination differ in length. The detail is a [`LengthMismatch`].
    LengthMismatch,
    /// A range lies outside its buffer.
    OutOfBounds,
    /// A launch has the wrong arguments or exceeds a limit. Nothing was launched.
    InvalidLaunch,
    /// Some other argument, setting or input is invalid.
    InvalidInput,
    /// No device, kernel, object or file has that name or number.
    NotFound,
    /// The resource is in use; the same call may work later.
    Busy,
    /// A timeout passed.
    TimedOut,
    /// The call is not allowed here: in a host function, or during a capture.
    NotAllowed,
    /// The process is exiting or is a forked child, or the runtime was shut down.
    ShutDown,
    /// The operating system failed a request.
    Io,
    /// Stored data is damaged.
    Corrupt,
    /// The driver failed in another way. For a call of ours, the detail is a [`CallError`].
    Driver,
    /// An error from the user's own code.
    Other,
}

impl Error {
    /// Wraps a message or another error, which [`detail`](Self::detail) gives back.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self(Arc::new((kind, cause.into())))
    }

    /// What sort of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The first value of type `T` in the chain of causes.
    pub fn detail<T: StdError + 'static>(&self) -> Option<&T> {
        let first: &(dyn StdError + 'static) = &*self.0.1;
        std::iter::successors(Some(first), |&cause| cause.source()).find_map(|cause| {
            cause.downcast_ref::<T>().or_else(|| cause.downcast_ref::<Self>()?.detail())
        })
    }

    /// The driver's status, if a driver call failed.
    pub fn status(&self) -> Option<CUresult> {
        let foreign = || self.detail::<ForeignFailure>().map(|failure| failure.status);
        self.detail::<CallError>().map(CallError::status).or_else(foreign)
    }

    /// Whether the context's work will never run again, so that nothing need wait for it.
    #[doc(hidden)]
    pub fn ends_all_work(&self) -> bool {
        matches!(self.kind(), ErrorKind::DeviceFault | ErrorKind::ShutDown)
    }

    /// Whether the driver refused the call because of a graph capture.
    pub(crate) fn is_due_to_capture(&self) -> bool {
        let first = CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED.0;
        let last = CUresult::CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD.0;
        self.status().is_some_and(|status| (first..=last).contains(&status.0))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.fmt(f)
    }
}

/// Shows the kind and the message, as this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.1.source()
    }
}

impl ErrorKind {
    pub(crate) fn of_status(status: CUresult) -> Self {
        match status {
            _ if status.is_sticky() => Self::DeviceFault,
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory,
            CUresult::CUDA_ERROR_NOT_SUPPORTED
            | CUresult::CUDA_ERROR_UNSUPPORTED_LIMIT
            | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Self::Unsupported,
            CUresult::CUDA_ERROR_DEINITIALIZED | CUresult::CUDA_ERROR_NOT_INITIALIZED => {
                Self::ShutDown
            }
            _ => Self::Driver,
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let full = error.is_out_of_memory().then_some(ErrorKind::OutOfMemory);
        Self::new(full.unwrap_or_else(|| ErrorKind::of_status(error.status())), error)
    }
}

/// A failed call whose cause a simulator knows.
#[derive(Debug, thiserror::Error)]
#[error("{} failed with {}: {cause}", .source.function(), .source.status())]
struct SimulatorDiagnosis {
    source: CallError,
    cause: String,
}

impl Error {
    pub(crate) fn explained(source: CallError, cause: String) -> Self {
        Self::new(Self::from(source).kind(), SimulatorDiagnosis { source, cause })
    }
}

/// A driver call that another library made.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed with {status}; see this status in the CUDA driver API reference")]
pub(crate) struct ForeignFailure {
    pub(crate) call: &'static str,
    pub(crate) status: CUresult,
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::new(ErrorKind::NoDriver, error)
    }
}

impl From<custrata_sys::setting::Invalid> for Error {
    fn from(error: custrata_sys::setting::Invalid) -> Self {
        Self::new(ErrorKind::InvalidInput, error)
    }
}

impl From<info::Error> for Error {
    fn from(error: info::Error) -> Self {
        let kind = match error {
            info::Error::NoDriver(error) => return error.into(),
            info::Error::Driver(error) => return error.into(),
            info::Error::NoSuchDevice { .. } => ErrorKind::NotFound,
            info::Error::UnsupportedAttribute(_) | info::Error::UnknownArchitecture(_) => {
                ErrorKind::Unsupported
            }
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// The detail of [`ErrorKind::LengthMismatch`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot copy {from} elements into {to}; slice the longer side to the same length")]
#[non_exhaustive]
pub struct LengthMismatch {
    /// Elements in the source.
    pub from: usize,
    /// Elements in the destination.
    pub to: usize,
}

impl LengthMismatch {
    #[doc(hidden)]
    #[inline]
    pub fn check(from: usize, to: usize) -> Result<()> {
        if from == to {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::LengthMismatch, Self { from, to }))
        }
    }
}

/// Turns a query's "not ready" into `false`.
pub(crate) fn readiness(query: Result<(), CallError>) -> Result<bool, CallError> {
    match query {
        Err(error) if error.status() == CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        other => other.map(|()| true),
    }
}

/// A message in place of that of the error that caused it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Reworded {
    pub(crate) message: String,
    pub(crate) source: Error,
}

/// Turns the driver's refusal of a call into an input error with `message`. Use it where the user's
/// arguments are the only unchecked ones. Faults, errors with a kind of their own and the driver's
/// own failures pass unchanged.
pub(crate) fn as_input_error(message: &str) -> impl FnOnce(Error) -> Error {
    let saw_input = |call: &CallError| {
        let enters = ["cuCtx", "cuThread"].iter().any(|it| call.function().starts_with(it));
        !enters && call.status() != CUresult::CUDA_ERROR_UNKNOWN
    };
    move |source| match source.kind() {
        ErrorKind::Driver if source.detail().is_some_and(saw_input) => {
            Error::new(ErrorKind::InvalidInput, Reworded { message: message.to_owned(), source })
        }
        _ => source,
    }
}
