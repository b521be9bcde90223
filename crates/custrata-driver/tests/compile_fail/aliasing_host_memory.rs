use custrata_driver::*;

fn region_and_its_slice(stream: &Stream, values: &mut [u32]) -> Result<()> {
    let mut region = RegionMut::in_host(values, [4])?;
    values[0] = 1;
    stream.fill_region(&mut region, 2)
}

fn texture_and_a_host_write(pinned: &mut PinnedBuffer<f32>) -> Result<u64> {
    let texture = Region::in_buffer(&*pinned, [8, 8])?.texture(&TextureDescriptor::new())?;
    pinned.write()?[0] = 1.0;
    Ok(texture.as_raw())
}

fn elements_after_their_view(pinned: &PinnedBuffer<u32>) -> Result<u32> {
    let view = pinned.read()?;
    let elements = &*view;
    drop(view);
    Ok(elements[0])
}

fn main() {}
