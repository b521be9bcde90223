//! The types of number that an object can be known to hold.

use std::any::TypeId;
use std::fmt;

macro_rules! element_types {
    ($($(#[$docs:meta])* $variant:ident $name:literal $size:literal,)*) => {
        /// The kind of number that a stored buffer holds, even where it is stored as bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $($(#[$docs])* $variant,)*
        }

        impl ElementType {
            /// The size of one number in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }

            /// Its name in NumPy and PyTorch, such as `bfloat16`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The type with this [`name`](Self::name).
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

element_types! {
    /// A byte that is 0 or 1.
    Bool "bool" 1,
    /// `u8`.
    U8 "uint8" 1,
    /// `u16`.
    U16 "uint16" 2,
    /// `u32`.
    U32 "uint32" 4,
    /// `u64`.
    U64 "uint64" 8,
    /// `u128`.
    U128 "uint128" 16,
    /// `i8`.
    I8 "int8" 1,
    /// `i16`.
    I16 "int16" 2,
    /// `i32`.
    I32 "int32" 4,
    /// `i64`.
    I64 "int64" 8,
    /// `i128`.
    I128 "int128" 16,
    /// A float with 4 bits of exponent and 3 of mantissa, and no infinities.
    F8E4M3 "float8_e4m3fn" 1,
    /// As [`F8E4M3`](Self::F8E4M3), with no negative zero.
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    /// A float with 5 bits of exponent and 2 of mantissa.
    F8E5M2 "float8_e5m2" 1,
    /// As [`F8E5M2`](Self::F8E5M2), with no infinities and no negative zero.
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    /// A power of two, which scales a block of smaller floats.
    F8E8M0 "float8_e8m0fnu" 1,
    /// `half::f16`.
    F16 "float16" 2,
    /// `half::bf16`.
    Bf16 "bfloat16" 2,
    /// `f32`.
    F32 "float32" 4,
    /// `f64`.
    F64 "float64" 8,
    /// A real and an imaginary `f16`.
    Complex32 "complex32" 4,
    /// A real and an imaginary `f32`.
    Complex64 "complex64" 8,
    /// A real and an imaginary `f64`.
    Complex128 "complex128" 16,
}

impl ElementType {
    /// The type of `T` if that is a number, or of its elements if it is an array of 1 to 4, 8 or 16
    /// numbers. `f16` and `bf16` need the `half` feature.
    #[inline]
    pub fn of<T: 'static>() -> Option<Self> {
        macro_rules! find {
            ($($type:ty => $element:ident),*) => {
                $(if is_or_holds::<T, $type>() { return Some(Self::$element); })*
            };
        }
        find!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64, u128 => U128);
        find!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => I64, i128 => I128);
        find!(f32 => F32, f64 => F64);
        #[cfg(feature = "half")]
        find!(half::f16 => F16, half::bf16 => Bf16);
        None
    }

    /// The type of each part of a complex number, and otherwise itself.
    pub(crate) fn real(self) -> Self {
        match self {
            Self::Complex32 => Self::F16,
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            real => real,
        }
    }
}

#[inline]
fn is_or_holds<T: 'static, Number: 'static>() -> bool {
    macro_rules! ids {
        ($($len:literal)*) => { [TypeId::of::<Number>(), $(TypeId::of::<[Number; $len]>()),*] };
    }
    ids!(1 2 3 4 8 16).contains(&TypeId::of::<T>())
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
