use custrata_driver::*;

fn first(buffer: &DeviceBuffer<u32>) -> Result<u32> {
    Ok(Buffer::read(buffer)?[0])
}

fn main() {}
