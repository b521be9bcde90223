//! Arrays, textures, surfaces and pitched memory.

use custrata::pool::ArrayPool;
use custrata::{ArrayShape, LaunchConfig, Region, RegionMut, Result, TextureDescriptor};

use super::{Fixture, kernels};

pub fn textures(fixture: &Fixture) -> Result<()> {
    // SAFETY: it is PTX.
    let module = ok!(unsafe { fixture.context.load_module(kernels::PTX) });
    let (double, stream) = (ok!(module.function("double_texel")), ok!(fixture.stream()));
    let from = ok!(stream.upload_array(&[21_u32; 4], [2, 2]));
    let mut to = ok!(stream.upload_array(&[0_u32; 4], [2, 2]));
    let (texture, mut surface) = (ok!(from.texture(&TextureDescriptor::new())), ok!(to.surface()));
    // SAFETY: the kernel reads one texel, and writes one.
    ok!(unsafe { stream.launch(&double, LaunchConfig::new(1, 1), (&texture, &mut surface)) });
    drop((from, texture, surface));
    assert_eq!(ok!(stream.download_array(&to)), [42, 0, 0, 0]);
    Ok(())
}

pub fn regions(fixture: &Fixture) -> Result<()> {
    let (stream, mut rows) =
        (ok!(fixture.stream()), ok!(fixture.context.alloc_pitched::<u32, 2>([4, 2])));
    for (x, value) in [0, 0x0102_0102, 7].into_iter().enumerate() {
        ok!(stream.fill_region(&mut rows.part_mut([x, 0], [1, 2])?, value));
    }
    ok!(stream.copy_region(&Region::in_host(&[8, 9], [1, 2])?, &mut rows.part_mut([3, 0], [1, 2])?));
    let mut flat = ok!(stream.zeros::<u16>(4));
    ok!(stream.fill_region(
        &mut RegionMut::in_buffer(&mut flat, [2, 2])?.into_part([0, 0], [1, 2])?,
        0x0102
    ));
    let mut bytes = flat.slice_mut(..)?.cast::<u8>()?;
    ok!(stream
        .fill_region(&mut RegionMut::in_buffer(&mut bytes, [4, 2])?.into_part([2, 0], [1, 2])?, 3));
    assert_eq!(ok!(stream.download(&flat)), [0x0102, 3, 0x0102, 3]);
    let _texture = ok!(rows.texture(&TextureDescriptor::new()));
    assert_eq!(ok!(stream.download_region(&rows.part([0, 1], [4, 1])?)), [0, 0x0102_0102, 7, 9]);
    Ok(())
}

pub fn array_pool(fixture: &Fixture) -> Result<()> {
    let (pool, stream) = (ArrayPool::new(&fixture.context), ok!(fixture.stream()));
    for value in [1, 2] {
        let mut levels = ok!(pool.alloc::<u32>(ArrayShape::new([2, 2]).with_all_levels()));
        ok!(stream.fill_region(&mut levels.level_mut(1)?, value));
        assert_eq!(ok!(stream.download_region(&levels.level(1)?)), [value]);
    }
    pool.set_limit(ok!(fixture.context.array_bytes::<u32>([4, 4])));
    drop(ok!(pool.alloc::<u32>([4, 4])));
    assert_eq!(pool.stats().live_blocks, 0);
    Ok(())
}
