//! Safe ways to launch the kernels of `kernels.cu`.

use custrata_driver::{DeviceBuffer, Module, PitchedBuffer, Pod, Result, Stream, Surface, Texture};
use custrata_testkit::Gpu;

/// How a texture or surface is addressed.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Line,
    Plane,
    Volume,
    Lines,
    Planes,
    /// A plane, with the mipmap level as the third coordinate.
    Levels,
}

pub struct ArrayKernels(pub Module);

impl ArrayKernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        // SAFETY: it is PTX.
        unsafe { gpu.context.load_module(include_str!("kernels.ptx")) }.map(Self)
    }

    /// Queues samples at points that are on the device. `kernel` has to suit `T`.
    pub fn queue_samples<T: Pod>(
        &self,
        stream: &Stream,
        kernel: &str,
        (texture, form): (&Texture<'_>, Form),
        at: &DeviceBuffer<[f32; 4]>,
    ) -> Result<DeviceBuffer<[T; 4]>> {
        let (mut out, len) = (stream.alloc(at.len())?, at.len());
        let arguments = (texture, form as u32, at, &mut out, len);
        // SAFETY: the kernel reads `len` points, and writes as many values.
        unsafe { stream.launch(&self.0.function(kernel)?, len, arguments) }?;
        Ok(out)
    }

    /// Samples a texture that reads as floats.
    pub fn floats<const N: usize>(
        &self,
        stream: &Stream,
        texture: &Texture<'_>,
        form: Form,
        at: &[[f32; N]],
    ) -> Result<Vec<[f32; 4]>> {
        let at = points(stream, at)?;
        stream.download(&self.queue_samples(stream, "sample_floats", (texture, form), &at)?)
    }

    /// Samples a 1D texture that reads as integers.
    pub fn integers(&self, stream: &Stream, texture: &Texture<'_>, x: f32) -> Result<[i32; 4]> {
        let (source, at) = ((texture, Form::Line), points(stream, &[[x]])?);
        Ok(stream.download(&self.queue_samples(stream, "sample_integers", source, &at)?)?[0])
    }

    /// Stores `first` plus its index in every element of a `u32` surface.
    pub fn number(
        &self,
        stream: &Stream,
        (surface, form): (&mut Surface<'_>, Form),
        extent: [usize; 3],
        first: u32,
    ) -> Result<()> {
        let (kernel, len) = (self.0.function("number")?, extent.iter().product::<usize>());
        // SAFETY: the kernel touches only the surface, and faults outside it.
        unsafe { stream.launch(&kernel, len, (surface, form as u32, extent, first)) }
    }

    /// Loads an element of a 2D `u32` surface.
    pub fn element(&self, stream: &Stream, surface: &Surface<'_>, [x, y]: [u32; 2]) -> Result<u32> {
        let mut out = stream.alloc::<u32>(1)?;
        // SAFETY: the kernel reads the surface, and writes one value.
        unsafe { stream.launch(&self.0.function("load")?, 1, (surface, x, y, &mut out)) }?;
        Ok(stream.download(&out)?[0])
    }

    /// Adds 1 to every element.
    pub fn increase_rows(&self, stream: &Stream, rows: &mut PitchedBuffer<u32>) -> Result<()> {
        let ([width, height, depth], pitch) = (rows.extent(), rows.pitch());
        let (kernel, height) = (self.0.function("increase_rows")?, height * depth);
        // SAFETY: the kernel touches that many rows of that width.
        unsafe { stream.launch(&kernel, width * height, (rows, pitch, width, height)) }
    }
}

/// Uploads points of up to three coordinates.
pub fn points<const N: usize>(stream: &Stream, at: &[[f32; N]]) -> Result<DeviceBuffer<[f32; 4]>> {
    let padded = |point: &[f32; N]| [0, 1, 2, 3].map(|i| point.get(i).copied().unwrap_or(0.0));
    stream.upload(&at.iter().map(padded).collect::<Vec<_>>())
}
