//! Our memory in cudarc's calls.
//!
//! A loan is one submission that spans a closure, so it does not rely on cudarc's `SyncOnDrop`,
//! which can be forgotten and has no hook for us.

use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::{SharedStream, borrow_context, require_context};
use crate::base::retry::retry_wait;
use crate::base::sync::Mutex;
use crate::core::foreign_stream::PER_THREAD_STREAM;
use crate::core::tracking::Use;
use crate::{Error, Pod, Result, Slice, SliceMut, View, ViewMut};

/// Elements of ours that cudarc can read: a `DevicePtr`, and by `&` a kernel's argument.
#[derive(Debug)]
pub struct Lent<'s, T> {
    pub(super) address: CUdeviceptr,
    len: usize,
    scope: &'s Scope,
    _elements: PhantomData<T>,
}

/// Elements of ours that cudarc can write: a `DevicePtrMut`, and by `&mut` a kernel's argument.
#[derive(Debug)]
pub struct LentMut<'s, T>(pub(super) Lent<'s, T>);

/// What [`SharedStream::lend`] takes. The trait is sealed.
///
/// | Given | The closure gets |
/// | --- | --- |
/// | `&buffer`, `&guard` or a [`Slice`] | a [`Lent`] |
/// | `&mut buffer`, `&mut guard` or a [`SliceMut`] | a [`LentMut`] |
/// | a tuple of up to 8, or a `Vec` | the same of those |
pub trait Loan<'a> {
    /// What the closure gets.
    type Lent<'s>;

    #[doc(hidden)]
    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Self::Lent<'s>;
}

/// One call of [`SharedStream::lend`]. It cannot be named outside this crate.
#[derive(Debug)]
pub struct Scope {
    shared: SharedStream,
    /// The stream that the closure's work goes on.
    work_stream: Arc<CudaStream>,
    /// If `work_stream` is the per-thread default stream, the thread that it belongs to.
    thread: Option<ThreadId>,
    /// The contexts to synchronize because another stream was given a pointer: that stream's, and
    /// ours. The stream itself may be destroyed before the loan ends.
    to_synchronize: Mutex<Vec<Arc<CudaContext>>>,
    failure: OnceLock<Error>,
}

impl Scope {
    /// Orders `stream`'s next call after all earlier uses of what is lent.
    fn order_use(&self, stream: &CudaStream) {
        if *stream != *self.work_stream
            || self.thread.is_some_and(|it| it != thread::current().id())
        {
            self.note_other_stream(stream);
        }
        self.synchronize_others();
    }

    fn note_other_stream(&self, stream: &CudaStream) {
        let mut to_synchronize = self.to_synchronize.lock();
        for context in [self.work_stream.context(), stream.context()] {
            if !to_synchronize.contains(context) {
                to_synchronize.push(context.clone());
            }
        }
    }

    /// Orders `later` after `earlier`, or else has the next [`Self::synchronize_others`] wait for
    /// both.
    fn join(&self, later: &CudaStream, earlier: &CudaStream) {
        if later != earlier && later.join(earlier).is_err() {
            self.note_other_stream(&self.work_stream);
        }
    }

    /// Waits for the work that may be on other streams.
    fn synchronize_others(&self) {
        let driver = self.shared.stream().context().driver();
        for theirs in self.to_synchronize.lock().iter() {
            // SAFETY: sharing the stream has checked the driver.
            let synchronize = || unsafe { borrow_context(driver, theirs) }?.synchronize();
            if let Err(error) = retry_wait(synchronize) {
                _ = self.failure.set(error);
            }
        }
    }
}

/// Orders the shared stream after the loan's work, even if the closure panics.
struct EndOfLoan<'s>(&'s Scope);

impl Drop for EndOfLoan<'_> {
    fn drop(&mut self) {
        self.0.join(self.0.shared.cudarc(), &self.0.work_stream);
        self.0.synchronize_others();
    }
}

impl SharedStream {
    /// Lends our memory to the calls of cudarc that `work` makes. As in a launch, `&x` is a read
    /// and `&mut x` a write. The context is current, and the calls are ordered as in
    /// [`Stream::with_raw`](crate::Stream::with_raw).
    ///
    /// On this stream nothing blocks. A call on any other is ordered too, but by waiting for the
    /// whole context before and after it; name that stream in [`lend_on`](Self::lend_on) instead.
    pub fn lend<'a, L: Loan<'a>, R>(
        &self,
        loan: L,
        work: impl for<'s> FnOnce(L::Lent<'s>) -> R,
    ) -> Result<R> {
        self.lend_within_context(self.cudarc(), loan, work)
    }

    /// As [`lend`](Self::lend), for work on another of cudarc's streams in this context. That may
    /// be the calling thread's per-thread default stream, which cannot be shared. Nothing blocks:
    /// `stream` waits for this stream before `work`, and this stream waits for `stream` afterwards.
    pub fn lend_on<'a, L: Loan<'a>, R>(
        &self,
        stream: &Arc<CudaStream>,
        loan: L,
        work: impl for<'s> FnOnce(L::Lent<'s>) -> R,
    ) -> Result<R> {
        require_context(self.stream().context(), stream.context())?;
        self.lend_within_context(stream, loan, work)
    }

    fn lend_within_context<'a, L: Loan<'a>, R>(
        &self,
        work_stream: &Arc<CudaStream>,
        loan: L,
        work: impl for<'s> FnOnce(L::Lent<'s>) -> R,
    ) -> Result<R> {
        let (to_synchronize, failure, mut uses) = Default::default();
        let thread =
            (work_stream.cu_stream().cast() == PER_THREAD_STREAM).then(|| thread::current().id());
        let scope = Scope {
            shared: self.clone(),
            work_stream: work_stream.clone(),
            thread,
            to_synchronize,
            failure,
        };
        let lent = loan.lend(&scope, &mut uses);
        let result = self.stream().submit_for_user(&uses, |_| {
            let _end = EndOfLoan(&scope);
            scope.join(work_stream, self.cudarc());
            scope.synchronize_others();
            work(lent)
        })?;
        scope.failure.get().cloned().map_or(Ok(result), Err)
    }
}

impl<'a, T: Pod> Loan<'a> for Slice<'a, T> {
    type Lent<'s> = Lent<'s, T>;

    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Lent<'s, T> {
        uses.push(self.as_use());
        Lent { address: self.address(), len: self.len(), scope, _elements: PhantomData }
    }
}

impl<'a, T: Pod> Loan<'a> for SliceMut<'a, T> {
    type Lent<'s> = LentMut<'s, T>;

    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> LentMut<'s, T> {
        uses.push(self.as_use());
        LentMut(Lent { address: self.address(), len: self.len(), scope, _elements: PhantomData })
    }
}

impl<'a, V: View> Loan<'a> for &'a V {
    type Lent<'s> = Lent<'s, V::Element>;

    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Self::Lent<'s> {
        self.as_slice().lend(scope, uses)
    }
}

impl<'a, V: ViewMut> Loan<'a> for &'a mut V {
    type Lent<'s> = LentMut<'s, V::Element>;

    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Self::Lent<'s> {
        self.as_slice_mut().lend(scope, uses)
    }
}

impl<'a, L: Loan<'a>> Loan<'a> for Vec<L> {
    type Lent<'s> = Vec<L::Lent<'s>>;

    fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Self::Lent<'s> {
        self.into_iter().map(|loan| loan.lend(scope, uses)).collect()
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<'a, $first: Loan<'a>, $($rest: Loan<'a>),*> Loan<'a> for ($first, $($rest),*) {
            type Lent<'s> = ($first::Lent<'s>, $($rest::Lent<'s>),*);

            #[allow(non_snake_case)]
            fn lend<'s>(self, scope: &'s Scope, uses: &mut Vec<Use<'a>>) -> Self::Lent<'s> {
                let ($first, $($rest),*) = self;
                ($first.lend(scope, uses), $($rest.lend(scope, uses)),*)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);

impl<T> DeviceSlice<T> for Lent<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.scope.work_stream
    }
}

impl<T> DevicePtr<T> for Lent<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.scope.order_use(stream);
        (self.address, SyncOnDrop::Sync(None))
    }
}

impl<T> DeviceSlice<T> for LentMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl<T> DevicePtr<T> for LentMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for LentMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is the address, which is borrowed until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Lent<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, lent: &'b Lent<'_, T>) -> &mut Self {
        lent.scope.synchronize_others();
        self.arg(&lent.address)
    }
}

// SAFETY: as for `Lent`.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut LentMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, lent: &'b mut LentMut<'_, T>) -> &mut Self {
        self.arg(&lent.0)
    }
}
