//! Kernel arguments.

use smallvec::SmallVec;

use crate::tracking::Use;
use crate::{Pod, Slice, SliceMut, View, ViewMut};

/// What a kernel can be given:
///
/// | Argument | The kernel gets | Ordered as |
/// | --- | --- | --- |
/// | a [`Pod`] value | its bytes | |
/// | `&buffer`, or a [`Slice`] | a pointer | a read |
/// | `&mut buffer`, or a [`SliceMut`] | a pointer | a write |
/// | [`Indirect`] | nothing | what it wraps |
/// | a tuple of up to 16, or `&`[`ArgList`] | each in turn | |
///
/// `Marker` only keeps these cases apart, and is always inferred. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to a kernel",
    note = "pass a `Pod` value, `&buffer` to read it, `&mut buffer` to write it, or a tuple of these"
)]
pub trait Arg<'a, Marker> {
    #[doc(hidden)]
    fn append(self, list: &mut ArgList<'a>, _: Seal);
}

/// Cannot be named outside this crate.
#[derive(Clone, Copy, Debug)]
pub struct Seal;

#[derive(Debug)]
pub enum ByValue {}

#[derive(Debug)]
pub enum Tracked {}

#[derive(Debug)]
pub enum Several {}

/// Declares buffers that a kernel reaches through pointers stored elsewhere. They are ordered and
/// kept alive like arguments, but take no parameter: `(&table, Indirect((&a, &mut b)))`.
#[derive(Debug)]
pub struct Indirect<A>(pub A);

/// Arguments put together at run time. Pass it by reference, as often as needed.
#[derive(Debug, Default)]
pub struct ArgList<'a> {
    /// Each value starts on a word.
    words: SmallVec<[u64; 16]>,
    sizes: SmallVec<[usize; 16]>,
    uses: SmallVec<[Use<'a>; 8]>,
}

impl<'a> ArgList<'a> {
    /// No arguments.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument.
    #[inline]
    pub fn push<M>(&mut self, argument: impl Arg<'a, M>) -> &mut Self {
        argument.append(self, Seal);
        self
    }

    /// Appends one parameter, given as its bytes. An empty one is no parameter.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        for chunk in bytes.chunks(size_of::<u64>()) {
            let mut word = [0; size_of::<u64>()];
            word[..chunk.len()].copy_from_slice(chunk);
            self.words.push(u64::from_ne_bytes(word));
        }
        if !bytes.is_empty() {
            self.sizes.push(bytes.len());
        }
        self
    }

    #[inline]
    pub(crate) fn declare(&mut self, used: Use<'a>) -> &mut Self {
        self.uses.push(used);
        self
    }

    #[inline]
    pub(crate) fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    #[inline]
    pub(crate) fn uses(&self) -> &[Use<'a>] {
        &self.uses
    }

    /// A pointer to each value, as the driver takes them. It only reads through them.
    #[inline]
    pub(crate) fn pointers(&self) -> SmallVec<[*mut std::ffi::c_void; 16]> {
        let mut pointers = SmallVec::new();
        let mut next = self.words.as_ptr();
        for size in self.sizes() {
            pointers.push(next.cast_mut().cast());
            next = next.wrapping_add(size.div_ceil(size_of::<u64>()));
        }
        pointers
    }
}

impl<'a, T: Pod> Arg<'a, ByValue> for T {
    #[inline]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push_bytes(bytemuck::bytes_of(&self));
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, Tracked> for Slice<'b, T> {
    #[inline]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare(self.as_use()).push(self.address());
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, Tracked> for SliceMut<'b, T> {
    #[inline]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare(self.as_use()).push(self.address());
    }
}

impl<'a, 'b: 'a, V: View> Arg<'a, Tracked> for &'b V {
    #[inline]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push(self.as_slice());
    }
}

impl<'a, 'b: 'a, V: ViewMut> Arg<'a, Tracked> for &'b mut V {
    #[inline]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push(self.as_slice_mut());
    }
}

impl<'a, M, A: Arg<'a, M>> Arg<'a, Indirect<M>> for Indirect<A> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let (words, sizes) = (list.words.len(), list.sizes.len());
        list.push(self.0);
        list.words.truncate(words);
        list.sizes.truncate(sizes);
    }
}

impl<'a, 'b: 'a, 'c: 'b> Arg<'a, Several> for &'b ArgList<'c> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.words.extend_from_slice(&self.words);
        list.sizes.extend_from_slice(&self.sizes);
        self.uses.iter().for_each(|&used| _ = list.declare(used));
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $first_marker:ident $($rest:ident $marker:ident)*) => {
        impl<'a, $first_marker, $first: Arg<'a, $first_marker>, $($marker, $rest: Arg<'a, $marker>),*>
            Arg<'a, ($first_marker, $($marker),*)> for ($first, $($rest),*)
        {
            #[inline]
            #[allow(non_snake_case)]
            fn append(self, list: &mut ArgList<'a>, _: Seal) {
                let ($first, $($rest),*) = self;
                list.push($first)$(.push($rest))*;
            }
        }
        tuples!($($rest $marker)*);
    };
}

tuples!(A MA B MB C MC D MD E ME F MF G MG H MH I MI J MJ K MK L ML M MM N MN O MO P MP);
