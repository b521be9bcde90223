//! What the table and its requests remember about packing. `packing` makes the decisions.

/// Packing has paid after this many uses of a packed replica.
const PAYING_USES: u8 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Packing {
    /// The object's kind and size allow packing.
    pub(super) is_allowed: bool,
    /// Its present value does not pack.
    pub(super) is_incompressible: bool,
    pub(super) score: u8,
    pub(super) attempts: u8,
    /// The uses of a packed replica since the last attempt.
    pub(super) uses: u8,
}

impl Packing {
    #[inline]
    pub(super) fn note_write(&mut self) {
        (self.is_incompressible, self.score) = (false, 0);
        if self.uses >= PAYING_USES {
            self.attempts = 0;
        }
    }

    /// Decoding for the host is slow, and the host needs a raw copy anyway.
    #[inline]
    pub(super) fn note_host_use(&mut self) {
        self.score = 0;
    }
}

/// What measuring an object has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    PacksInto(usize),
    Incompressible,
    /// The device's work did not end soon enough to wait for.
    Postponed,
    Failed,
}

/// How far a request has come with one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Measuring {
        version: u64,
    },
    Measured {
        version: u64,
        bytes: usize,
    },
    Encoded,
    /// Its packed copy has been made in a lower tier.
    Saved,
    Abandoned,
}

/// The last object that a device had to upload again.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reload {
    /// The count of accesses at that upload.
    pub(super) at: u64,
    /// The accesses since its last use.
    pub(super) gap: u64,
}
