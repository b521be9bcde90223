use custrata_driver::*;

fn overlap(stream: &Stream, mut buffer: DeviceBuffer<u32>) -> Result<()> {
    stream.copy(&buffer.slice(0..4)?, &mut buffer.slice_mut(2..6)?)
}

fn main() {}
