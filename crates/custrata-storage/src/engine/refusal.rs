//! Turns the table's refusals into users' errors, and errors into the table's failures.

use custrata_driver::{Error, ErrorKind};

use super::EngineState;
use crate::NoRoom;
use crate::core::{Cause, Failure, Outlook, Refusal, Shortage, TierId, Wait};
use custrata_pool::OutOfMemory;

#[derive(Debug, thiserror::Error)]
#[error("no guard made room in time: {0}")]
struct Late(#[source] Error);

impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Self {
        if let Cause::Failed(error) = &shortage.root().cause {
            return error.clone();
        }
        let Shortage { tier, asked_bytes, limit: budget, used_bytes, cause, .. } = shortage;
        let is_physical = matches!(cause, Cause::PhysicalMemory);
        let cause = match cause {
            Cause::Full(error) | Cause::Failed(error) => return error,
            Cause::Below(below) => Some(Self::from(*below)),
            Cause::PhysicalMemory | Cause::Budget | Cause::InUse => None,
        };
        NoRoom { tier: tier.kind(), asked_bytes, budget, used_bytes, cause, is_physical }.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Object(error)
    }
}

/// For the errors of allocating in a tier, or of writing its files.
pub(super) fn failure_of(tier: TierId) -> impl Fn(Error) -> Failure {
    let is_too_large = |full: &OutOfMemory| full.limit.is_some_and(|it| full.asked_bytes > it);
    move |error| match error.kind() {
        ErrorKind::OutOfMemory if error.detail().is_some_and(is_too_large) => {
            Failure::TooLarge(tier, error)
        }
        ErrorKind::OutOfMemory => Failure::Full(tier, error),
        _ => Failure::Unusable(tier, error),
    }
}

impl EngineState {
    #[cold]
    pub(super) fn explain(&self, refusal: Refusal, had_timeout: bool) -> Error {
        let kind = if had_timeout { ErrorKind::TimedOut } else { ErrorKind::Busy };
        let reason = match refusal {
            Refusal::Failed(error) => return error,
            Refusal::Blocked(Wait::Held(member)) => {
                return self.table[member.id].error(kind, "is held by a guard; drop that, or wait");
            }
            Refusal::Blocked(Wait::Capacity(shortage)) => match shortage.outlook {
                Outlook::Held if had_timeout => return Error::new(kind, Late(shortage.into())),
                Outlook::Held | Outlook::Hopeless => return shortage.into(),
                Outlook::Behind => "an earlier request is waiting for its turn",
                Outlook::InTransit => "another thread is moving stored objects",
            },
            Refusal::Blocked(Wait::Moving(_)) => "another thread is moving stored objects",
            Refusal::Blocked(Wait::Behind(_) | Wait::Turn(_)) => {
                "an earlier request is waiting for its turn"
            }
        };
        Error::new(kind, format!("{reason}; try again, or wait"))
    }
}
