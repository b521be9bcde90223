use custrata_driver::*;

fn copy(stream: &Stream, from: &DeviceBuffer<u32>, to: &DeviceBuffer<u32>) -> Result<()> {
    stream.copy(from, to)
}

fn fill(stream: &Stream, buffer: &DeviceBuffer<u32>) -> Result<()> {
    stream.fill(&mut buffer.slice_mut(..)?, 0)
}

fn main() {}
