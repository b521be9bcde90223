//! Kernel arguments.

use std::ffi::c_void;
use std::ptr;

use custrata_sys::Declared;
use smallvec::SmallVec;

use crate::core::tracking::{Access, Use};
use crate::{Driver, Pod, Slice, SliceMut, View, ViewMut};

/// A launch with up to this many pointers and numbers allocates nothing.
const INLINE: usize = 16;

/// What a kernel can be given:
///
/// | Argument | The kernel gets | Ordered as |
/// | --- | --- | --- |
/// | a [`Pod`] value | its bytes | |
/// | `&buffer`, or a [`Slice`] | a pointer | a read |
/// | `&mut buffer`, or a [`SliceMut`] | a pointer | a write |
/// | [`Indirect`] | nothing | what it wraps |
/// | [`Table`](crate::Table) | a pointer to what it wraps, in device memory | what it wraps |
/// | `&buffers` or `&mut buffers`: a slice, array or vector of them | each in turn | reads, writes |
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
    /// The values, each of which starts on a word boundary.
    pub(super) words: SmallVec<[u64; INLINE]>,
    pub(super) sizes: SmallVec<[usize; INLINE]>,
    pub(super) tables: Vec<UnplacedTable>,
    uses: SmallVec<[Use<'a>; INLINE]>,
    /// The addresses behind the uses, which only a simulator looks at.
    buffers: SmallVec<[Declared; INLINE]>,
}

/// The contents of a table that has no address yet.
#[derive(Clone, Debug)]
pub(super) struct UnplacedTable {
    /// The word that will point to it, among the arguments or in the table around it.
    pub(super) pointer: usize,
    pub(super) words: Vec<u64>,
    pub(super) inner: Vec<UnplacedTable>,
}

impl<'a> ArgList<'a> {
    /// No arguments.
    #[inline]
    pub fn new() -> Self {
        Self {
            words: SmallVec::new(),
            sizes: SmallVec::new(),
            tables: Vec::new(),
            uses: SmallVec::new(),
            buffers: SmallVec::new(),
        }
    }

    /// Appends an argument.
    #[inline(always)]
    pub fn push<M>(&mut self, argument: impl Arg<'a, M>) -> &mut Self {
        argument.append(self, Seal);
        self
    }

    /// Appends one parameter, given as its bytes. An empty slice adds no parameter.
    #[inline(always)]
    pub fn push_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        // Unlike one loop over chunks, this leaves no call to `memcpy` for a size that is known.
        let (whole, rest) = bytes.as_chunks();
        whole.iter().for_each(|&word| self.words.push(u64::from_ne_bytes(word)));
        if !rest.is_empty() {
            let mut word = [0; size_of::<u64>()];
            word.iter_mut().zip(rest).for_each(|(place, &byte)| *place = byte);
            self.words.push(u64::from_ne_bytes(word));
        }
        if !bytes.is_empty() {
            self.sizes.push(bytes.len());
        }
        self
    }

    fn reserve(&mut self, buffers: usize) {
        self.words.reserve(buffers);
        self.sizes.reserve(buffers);
        self.uses.reserve(buffers);
        self.buffers.reserve(buffers);
    }

    #[inline(always)]
    pub(crate) fn declare(&mut self, used: Use<'a>) -> &mut Self {
        self.uses.push(used);
        self
    }

    /// Declares memory that the kernel reaches by address.
    #[inline(always)]
    pub(crate) fn declare_buffer(
        &mut self,
        used: Use<'a>,
        address: u64,
        bytes: usize,
    ) -> &mut Self {
        self.buffers.push(Declared {
            address,
            bytes,
            is_writable: matches!(used.access, Access::Write),
        });
        self.declare(used)
    }

    #[inline]
    pub(crate) fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    #[inline]
    pub(crate) fn uses(&self) -> &[Use<'a>] {
        &self.uses
    }

    /// Lends a pointer to each value, as the driver takes them. The driver only reads through the
    /// pointers. A simulator is told the buffers of the launch that `call` makes.
    #[inline]
    pub(crate) fn with_pointers<R>(
        &self,
        driver: &Driver,
        call: impl FnOnce(*mut *mut c_void) -> R,
    ) -> R {
        let (mut few, mut many) = ([ptr::null_mut(); INLINE], Vec::new());
        let sizes = self.sizes();
        let pointers = few.get_mut(..sizes.len()).unwrap_or_else(|| {
            many.resize(sizes.len(), ptr::null_mut());
            &mut many
        });
        let mut next = self.words.as_ptr();
        for (pointer, size) in pointers.iter_mut().zip(sizes) {
            *pointer = next.cast_mut().cast();
            next = next.wrapping_add(size.div_ceil(size_of::<u64>()));
        }
        self.declaring(driver, || call(pointers.as_mut_ptr()))
    }

    /// Tells a simulator that the kernels that `call` launches may touch the buffers.
    #[inline]
    pub(crate) fn declaring<R>(&self, driver: &Driver, call: impl FnOnce() -> R) -> R {
        driver.declare(Some(&self.buffers));
        let outcome = call();
        driver.declare(None);
        outcome
    }
}

impl<'a, T: Pod> Arg<'a, ByValue> for T {
    #[inline(always)]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push_bytes(bytemuck::bytes_of(&self));
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, Tracked> for Slice<'b, T> {
    #[inline(always)]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare_buffer(self.as_use(), self.address(), self.bytes()).push(self.address());
    }
}

impl<'a, 'b: 'a, T: Pod> Arg<'a, Tracked> for SliceMut<'b, T> {
    #[inline(always)]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.declare_buffer(self.as_use(), self.address(), self.bytes()).push(self.address());
    }
}

impl<'a, 'b: 'a, V: View> Arg<'a, Tracked> for &'b V {
    #[inline(always)]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push(self.as_slice());
    }
}

impl<'a, 'b: 'a, V: ViewMut> Arg<'a, Tracked> for &'b mut V {
    #[inline(always)]
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        list.push(self.as_slice_mut());
    }
}

impl<'a, M, A: Arg<'a, M>> Arg<'a, Indirect<M>> for Indirect<A> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        let (words, sizes, tables) = (list.words.len(), list.sizes.len(), list.tables.len());
        list.push(self.0);
        list.words.truncate(words);
        list.sizes.truncate(sizes);
        list.tables.truncate(tables);
    }
}

impl<'a, 'b: 'a, 'c: 'b> Arg<'a, Several> for &'b ArgList<'c> {
    fn append(self, list: &mut ArgList<'a>, _: Seal) {
        for mut table in self.tables.iter().cloned() {
            table.pointer += list.words.len();
            list.tables.push(table);
        }
        list.words.extend_from_slice(&self.words);
        list.sizes.extend_from_slice(&self.sizes);
        list.buffers.extend_from_slice(&self.buffers);
        list.uses.extend_from_slice(&self.uses);
    }
}

macro_rules! sets {
    ($($set:ty $(, const $len:ident)?;)*) => {$(
        impl<'a, 'b: 'a, V: View $(, const $len: usize)?> Arg<'a, Several> for &'b $set {
            fn append(self, list: &mut ArgList<'a>, _: Seal) {
                list.reserve(self.len());
                self.iter().for_each(|view| _ = list.push(view.as_slice()));
            }
        }

        impl<'a, 'b: 'a, V: ViewMut $(, const $len: usize)?> Arg<'a, Several> for &'b mut $set {
            fn append(self, list: &mut ArgList<'a>, _: Seal) {
                list.reserve(self.len());
                self.iter_mut().for_each(|view| _ = list.push(view.as_slice_mut()));
            }
        }
    )*};
}

sets!([V]; Vec<V>; [V; N], const N;);

macro_rules! tuples {
    () => {};
    ($first:ident $first_marker:ident $($rest:ident $marker:ident)*) => {
        impl<'a, $first_marker, $first: Arg<'a, $first_marker>, $($marker, $rest: Arg<'a, $marker>),*>
            Arg<'a, ($first_marker, $($marker),*)> for ($first, $($rest),*)
        {
            #[inline(always)]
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
