//! The element types that arrays and textures can have.

use custrata_sys::CUarray_format as Format;

use crate::{Pod, Zeroable};

/// An element of an array or a texture: `u8`, `i8`, `u16`, `i16`, `u32`, `i32`, [`HalfBits`] or
/// `f32`, alone or as `[_; 2]` or `[_; 4]`. The `half` feature adds `f16`. The trait is sealed.
///
/// CUDA has no arrays of three channels:
///
/// ```compile_fail,E0277
/// fn rgb(context: &custrata_driver::Context) {
///     context.alloc_array::<[u8; 3]>([64, 64]);
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "arrays and textures cannot hold `{Self}`",
    note = "use an integer of up to 32 bits, `HalfBits` or `f32`, alone or in 2 or 4 channels"
)]
pub trait Texel: Pod + Send + Sync + Sealed {
    #[doc(hidden)]
    const FORMAT: TexelFormat;
}

pub trait Sealed {}

/// The bits of an IEEE 754 half-precision float. Textures read it as an `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct HalfBits(pub u16);

// SAFETY: it is a `u16`.
unsafe impl Zeroable for HalfBits {}
// SAFETY: it is a `u16`.
unsafe impl Pod for HalfBits {}

/// A [`Texel`] type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TexelFormat {
    pub(super) channel: Format,
    pub(super) channels: u32,
    bytes: usize,
}

impl TexelFormat {
    /// The size of an element.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    pub(super) fn is_integer(self) -> bool {
        !matches!(self.channel, Format::CU_AD_FORMAT_HALF | Format::CU_AD_FORMAT_FLOAT)
    }

    pub(super) fn channel_bytes(self) -> usize {
        self.bytes / self.channels as usize
    }
}

macro_rules! texels {
    ($($type:ty => $channel:ident,)*) => {$(
        texels!($type, $channel, 1);
        texels!([$type; 2], $channel, 2);
        texels!([$type; 4], $channel, 4);
    )*};
    ($type:ty, $channel:ident, $channels:literal) => {
        impl Sealed for $type {}

        impl Texel for $type {
            const FORMAT: TexelFormat = TexelFormat {
                channel: Format::$channel,
                channels: $channels,
                bytes: size_of::<Self>(),
            };
        }
    };
}

texels! {
    u8 => CU_AD_FORMAT_UNSIGNED_INT8,
    u16 => CU_AD_FORMAT_UNSIGNED_INT16,
    u32 => CU_AD_FORMAT_UNSIGNED_INT32,
    i8 => CU_AD_FORMAT_SIGNED_INT8,
    i16 => CU_AD_FORMAT_SIGNED_INT16,
    i32 => CU_AD_FORMAT_SIGNED_INT32,
    HalfBits => CU_AD_FORMAT_HALF,
    f32 => CU_AD_FORMAT_FLOAT,
}

#[cfg(feature = "half")]
texels! {
    half::f16 => CU_AD_FORMAT_HALF,
}
