//! The function table, and one method of [`Driver`] for each entry.

#![allow(nonstandard_style, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};
use std::mem::transmute;

use crate::types::*;
use crate::{CallError, Driver, Version};

macro_rules! table {
    ($($name:ident $symbol:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        /// Names an entry of the table.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Function { $($name),* }

        impl Function {
            /// Every entry.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The name that `cuGetProcAddress` takes.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }

            /// The version of the prototype, at which it must be asked for.
            pub const fn version(self) -> Version {
                match self { $(Self::$name => Version::from_raw($version)),* }
            }
        }

        /// A typed pointer for each function that a driver has.
        #[derive(Clone, Debug, Default)]
        #[allow(missing_docs)]
        pub struct Prototypes {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> CUresult>),*
        }

        impl Prototypes {
            /// Fills the table.
            ///
            /// # Safety
            /// `resolve` returns null, or a function with that entry's prototype.
            pub unsafe fn resolve(mut resolve: impl FnMut(Function) -> *const c_void) -> Self {
                Self {
                    // SAFETY: by the caller's promise; null becomes `None`.
                    $($name: unsafe {
                        transmute::<*const c_void, Option<unsafe extern "C" fn($($type),*) -> CUresult>>(
                            resolve(Function::$name),
                        )
                    }),*
                }
            }

            /// The address of an entry, or null.
            pub fn address(&self, function: Function) -> *const c_void {
                match function {
                    $(Function::$name => self.$name.map_or(std::ptr::null(), |f| f as _)),*
                }
            }
        }

        impl Driver {$(
            #[doc = concat!("Calls `", stringify!($symbol), "`, as of version ", $version, ".")]
            ///
            /// # Safety
            /// The arguments must meet what NVIDIA documents for the function.
            #[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), CallError> {
                self.call(Function::$name, self.prototypes().$name, |function| {
                    // SAFETY: the caller vouches for the arguments; a driver is never unloaded.
                    unsafe { function($($argument),*) }
                })
            }
        )*}
    };
}

crate::with_functions!(table);

impl Function {
    /// The entry with this [`Function::name`].
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|function| function.name() == name)
    }

    /// The version from which the name means another prototype than ours.
    pub fn superseded(self) -> Option<Version> {
        let found = crate::functions::SUPERSEDED.iter().find(|(name, _)| *name == self.name());
        found.map(|(_, version)| Version::from_raw(*version))
    }
}
