//! Checking and submitting a launch.

use std::fmt::Arguments;
use std::ptr;

use super::config::Shape;
use crate::core::device::LaunchLimits;
use crate::core::tracking::{Access, Use};
use crate::{Arg, ArgList, Device, Error, ErrorKind, Function, LaunchConfig, Result, Stream};

/// The detail of an [`ErrorKind::InvalidLaunch`] whose arguments do not fit the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "kernel `{kernel}` takes {} arguments of {expected:?} bytes, but was given {} of {given:?}; \
     check their order and types",
    .expected.len(), .given.len()
)]
#[non_exhaustive]
pub struct ArgumentMismatch {
    /// The kernel's name.
    pub kernel: String,
    /// The size of each of its parameters.
    pub expected: Vec<usize>,
    /// The size of each argument.
    pub given: Vec<usize>,
}

/// A launch that is within every limit.
#[derive(Clone, Copy)]
pub(crate) struct CheckedLaunch {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl Function {
    /// Keeps the module loaded until the work is done.
    #[inline]
    pub(crate) fn as_use(&self) -> Use<'_> {
        Use { resource: &self.0.module, access: Access::Hold }
    }

    /// Every check that does not depend on the stream.
    pub(crate) fn check(&self, config: &LaunchConfig, list: &ArgList<'_>) -> Result<CheckedLaunch> {
        self.check_arguments(list.sizes())?;
        self.check_scheduling(config)
    }

    /// Checks the grid, the block and the shared memory, which is enough for a plain launch.
    #[inline(always)]
    pub(super) fn check_limits(
        &self,
        config: &LaunchConfig,
        limits: &LaunchLimits,
    ) -> Result<CheckedLaunch> {
        let (grid, block) = self.check_shape(config.shape, limits)?;
        let shared_bytes = self.check_shared_bytes(config.shared_bytes, limits)?;
        Ok(CheckedLaunch { grid, block, shared_bytes })
    }

    #[cold]
    pub(super) fn refusal(&self, problem: Arguments<'_>) -> Error {
        Error::new(ErrorKind::InvalidLaunch, format!("cannot launch `{}`: {problem}", self.name()))
    }

    #[inline(always)]
    fn check_arguments(&self, given: &[usize]) -> Result<()> {
        match self.0.parameter_sizes.as_deref() {
            Some(expected) if !expected.iter().eq(given) => {
                let (kernel, expected, given) = (self.name().into(), expected.into(), given.into());
                Err(Error::new(
                    ErrorKind::InvalidLaunch,
                    ArgumentMismatch { kernel, expected, given },
                ))
            }
            _ => Ok(()),
        }
    }

    /// The grid and the block, if they are within the limits.
    #[inline(always)]
    fn check_shape(&self, shape: Shape, limits: &LaunchLimits) -> Result<([u32; 3], [u32; 3])> {
        let max_threads = self.0.attributes.max_threads_per_block;
        let (grid, block) = match shape {
            Shape::Exact { grid, block } => (grid.0, block.0),
            Shape::Elements(count) => {
                let threads = self.0.block_size;
                let blocks = u32::try_from(count.div_ceil(threads as usize)).unwrap_or(u32::MAX);
                ([blocks, 1, 1], [threads, 1, 1])
            }
        };
        let exceeds = |extents: [u32; 3], most: [u32; 3]| (0..3).any(|i| extents[i] > most[i]);
        if exceeds(grid, limits.grid) {
            let most = limits.grid;
            return Err(self
                .refusal(format_args!("the grid {grid:?} exceeds {most:?}; loop in the kernel")));
        }
        if exceeds(block, limits.block) || !(1..=max_threads).contains(&block.iter().product()) {
            let most = limits.block;
            return Err(self.refusal(format_args!(
                "the block {block:?} must be within {most:?}, with 1 to {max_threads} threads in all"
            )));
        }
        Ok((grid, block))
    }

    #[inline(always)]
    fn check_shared_bytes(&self, dynamic: usize, limits: &LaunchLimits) -> Result<u32> {
        if !self.allow_shared_bytes(dynamic)? {
            let (fixed, most) = (self.0.attributes.static_shared_bytes, limits.shared_bytes);
            return Err(self.refusal(format_args!(
                "{dynamic} dynamic and {fixed} static bytes of shared memory exceed the device's \
                 {most} for a block; use smaller tiles"
            )));
        }
        Ok(dynamic as u32)
    }
}

impl Stream {
    /// Launches a kernel, after the work on other streams that its buffers conflict with.
    ///
    /// The launch is checked against every limit first, and the [arguments](Arg) against the
    /// [sizes of the parameters](Function::parameter_sizes). A grid of no blocks does nothing.
    ///
    /// # Safety
    /// The arguments have the types that the kernel expects. The kernel touches only the buffers
    /// among them, within their bounds, and writes only those passed as `&mut`. A variable of its
    /// module counts as a buffer if it is ever used as a [`Global`](crate::Global). An
    /// [early start](LaunchConfig::early_start) has one more condition.
    ///
    /// A captured launch must meet these conditions at every replay, with whatever its buffers then
    /// hold. It may also touch what [`Stream::replay_with`] declares for that replay.
    #[inline]
    pub unsafe fn launch<'a, M>(
        &self,
        function: &'a Function,
        config: impl Into<LaunchConfig>,
        arguments: impl Arg<'a, M>,
    ) -> Result<()> {
        let mut list = ArgList::new();
        list.declare(function.as_use()).push(arguments);
        // SAFETY: by the caller's promise.
        unsafe { self.launch_list(function, &config.into(), &list) }
    }

    /// # Safety
    /// As for [`Stream::launch`].
    #[inline(never)]
    unsafe fn launch_with_tables(
        &self,
        function: &Function,
        config: &LaunchConfig,
        list: &ArgList<'_>,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        self.place_tables(list, |placed| unsafe { self.launch_list(function, config, placed) })
    }

    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch_list(
        &self,
        function: &Function,
        config: &LaunchConfig,
        list: &ArgList<'_>,
    ) -> Result<()> {
        if !list.tables.is_empty() {
            // SAFETY: by the caller's promise.
            return unsafe { self.launch_with_tables(function, config, list) };
        }
        if function.0.needs_cluster || !config.scheduling.is_plain() || self.context().is_watched()
        {
            // SAFETY: by the caller's promise.
            return unsafe { self.launch_scheduled(function, config, list) };
        }
        function.check_arguments(list.sizes())?;
        // The stream's context is cheaper to get than the module's, and the two have to match.
        let limits = &self.context().device().0.limits;
        let CheckedLaunch { grid, block, shared_bytes } = function.check_limits(config, limits)?;
        if grid.contains(&0) {
            return Ok(());
        }
        let ([gx, gy, gz], [bx, by, bz], raw) = (grid, block, function.as_raw());
        self.submit(list.uses(), |driver, stream| {
            // SAFETY: the uses keep the module and the buffers alive, each pointer is to an
            // argument, and the caller vouches for the kernel.
            list.with_pointers(driver, |arguments| unsafe {
                let (shared, extra) = (shared_bytes, ptr::null_mut());
                driver.cuLaunchKernel(raw, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra)
            })
        })
    }
}

impl Device {
    /// Launches a kernel on the primary context's default stream.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub unsafe fn launch<'a, M>(
        &self,
        function: &'a Function,
        config: impl Into<LaunchConfig>,
        arguments: impl Arg<'a, M>,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.default_stream()?.launch(function, config, arguments) }
    }
}
