use custrata_driver::*;

fn read(stream: &Stream, mut buffer: PinnedBuffer<u32>) -> Result<u32> {
    let view = buffer.read()?;
    stream.fill(&mut buffer, 1)?;
    Ok(view[0])
}

fn write(stream: &Stream, mut buffer: ManagedBuffer<u32>) -> Result<Vec<u32>> {
    let mut view = buffer.write()?;
    let values = stream.download(&buffer);
    view[0] = 1;
    values
}

fn keep(buffer: &mut ManagedBuffer<u32>) -> Result<&mut [u32]> {
    buffer.with_host(|values| values)
}

fn main() {}
