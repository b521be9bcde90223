use custrata_driver::*;

fn dropped(stream: &Stream, buffer: DeviceBuffer<u32>) -> Result<Vec<u32>> {
    let slice = buffer.slice(..)?;
    drop(buffer);
    stream.download(&slice)
}

fn unmapped(stream: &Stream, mut buffer: GrowableBuffer<u32>) -> Result<Vec<u32>> {
    let slice = buffer.slice(..)?;
    buffer.unmap()?;
    stream.download(&slice)
}

fn split(stream: &Stream, buffer: DeviceBuffer<u32>) -> Result<Vec<u32>> {
    let _parts = buffer.into_split(1)?;
    stream.download(&buffer)
}

fn main() {}
