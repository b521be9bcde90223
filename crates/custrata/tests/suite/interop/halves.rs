//! `f16` and `bf16`.

use std::fmt::Debug;
use std::ops::Add;

use custrata::{
    ErrorKind, HalfBits, Instance, Number, Result, Runtime, TensorElement, TensorLayout, TensorMap,
    Texel,
};
use custrata_testkit::{Gpu, on_both_drivers};
use half::{bf16, f16};

fn check_builtins<T>(
    instance: &Instance,
    from_bits: fn(u16) -> T,
    round: fn(f32) -> T,
) -> Result<()>
where
    T: Number + Add<Output = T> + Into<f32> + PartialEq + Debug,
{
    let stream = instance.stream();
    // Every value, against a near one and a far one: ties, subnormals, infinities and NaN.
    let a: Vec<T> = (0..=u16::MAX).chain(0..=u16::MAX).map(from_bits).collect();
    let others = (0..=u16::MAX).map(|bits| bits ^ 0x85).chain((0..=u16::MAX).map(u16::swap_bytes));
    let b: Vec<T> = others.map(from_bits).collect();
    let (left, right, mut out) = (stream.upload(&a)?, stream.upload(&b)?, stream.zeros(a.len())?);
    let len = a.len() - 8;
    for [at, shift] in [[0, 0], [3, 1]] {
        let (left, right) = (left.slice(at..at + len)?, right.slice(shift..shift + len)?);
        let mut out = out.slice_mut(at..at + len)?;
        instance.add(&left, &right, &mut out)?;
        for ((found, &a), &b) in stream.download(&out)?.into_iter().zip(&a[at..]).zip(&b[shift..]) {
            let (found, wanted): (f32, f32) = (found.into(), (a + b).into());
            let both_nan = found.is_nan() && wanted.is_nan();
            assert!(found.to_bits() == wanted.to_bits() || both_nan, "{a:?} + {b:?}: {found}");
        }
    }

    // Added up in their own type, ones stop counting at 256 or 2,048.
    instance.fill(&mut out, round(0.5))?;
    instance.fill(&mut out.slice_mut(1..8190)?, round(1.0))?;
    assert_eq!(stream.download(&out)?[8189..8191], [round(1.0), round(0.5)]);
    assert_eq!(instance.sum(&out.slice(..8195)?)?, round(8192.0));
    assert_eq!(instance.sum(&out.slice(8187..8200)?)?, round(8.0));
    Ok(())
}

on_both_drivers!(the_built_in_kernels_round_as_the_cpu_does);
fn the_built_in_kernels_round_as_the_cpu_does(gpu: &Gpu) -> Result<()> {
    let instance = Runtime::builder().context(&gpu.context).build()?.instance()?;
    check_builtins(&instance, f16::from_bits, f16::from_f32)?;
    check_builtins(&instance, bf16::from_bits, bf16::from_f32)
}

on_both_drivers!(arrays_and_tensor_maps_take_them);
fn arrays_and_tensor_maps_take_them(gpu: &Gpu) -> Result<()> {
    let (stream, pixels) = (gpu.stream()?, [[f16::ONE, f16::MAX]; 6]);
    assert_eq!(<[f16; 2]>::FORMAT, <[HalfBits; 2]>::FORMAT);
    assert_eq!(stream.download_array(&stream.upload_array(&pixels, [3, 2])?)?, pixels);

    if gpu.device().info()?.compute_capability >= custrata::info::ComputeCapability::new(9, 0) {
        let matrix = stream.zeros::<bf16>(64)?;
        let layout = |rows| TensorLayout::new(TensorElement::Bf16, [8, rows], [8, 2]);
        TensorMap::new(matrix.slice(..)?, &layout(8))?;
        assert!(TensorMap::new(matrix.slice(..)?, &layout(9)).is_err());
    }
    Ok(())
}

on_both_drivers!(a_persistent_object_opens_only_as_its_own_kind_of_number);
fn a_persistent_object_opens_only_as_its_own_kind_of_number(gpu: &Gpu) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let runtime = Runtime::builder().context(&gpu.context).cache_dir(folder.path()).build()?;
    let storage = runtime.storage();
    storage.insert(&[f16::PI])?.persist("weights")?;
    assert_eq!(*storage.open::<f16>("weights")?.unwrap().read_host()?, [f16::PI]);
    assert_eq!(storage.open::<bf16>("weights").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(storage.open::<u16>("weights").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(storage.open::<HalfBits>("weights")?.is_some());
    Ok(())
}
