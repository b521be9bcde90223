//! The kernels against the CPU code. The simulator also checks each of their accesses.

use std::iter::zip;

use custrata_codec::{Coder, Element, decode, plan};
use custrata_driver::{DeviceBuffer, ErrorKind, Result, Stream, View, ViewMut};
use custrata_testkit::{Gpu, Stall, on_both_drivers, seeded_on_both_drivers};
use fastrand::Rng;

use crate::data::{BLOCK, ELEMENTS, bytes_of, damaged, mixture, noise, pack, weights};

fn buffers(stream: &Stream, lens: impl Iterator<Item = usize>) -> Result<Vec<DeviceBuffer<u8>>> {
    lens.map(|len| stream.alloc(len)).collect()
}

/// Plans, encodes and decodes the objects as one batch, and compares each step with the CPU's.
fn check_batch(gpu: &Gpu, objects: &[(Vec<u8>, Element)]) -> Result<()> {
    let (coder, stream) = (Coder::new(&gpu.context)?, gpu.stream()?);
    let raws = objects.iter().map(|(raw, _)| stream.upload(raw)).collect::<Result<Vec<_>>>()?;
    let typed: Vec<_> =
        zip(&raws, objects).map(|(raw, object)| (raw.as_slice(), object.1)).collect();
    let mut kept = Vec::new();
    for ((found, raw), (bytes, element)) in
        zip(zip(coder.plan_all(&stream, &typed)?, &raws), objects)
    {
        assert_eq!(found, plan(bytes, *element));
        kept.extend(found.map(|plan| (plan, raw.as_slice(), bytes, *element)));
    }
    assert!(!kept.is_empty());

    let mut packed = buffers(&stream, kept.iter().map(|job| job.0.packed_len()))?;
    let mut decoded = buffers(&stream, kept.iter().map(|job| job.0.raw_len()))?;
    let jobs = zip(&kept, &mut packed).map(|(job, packed)| (job.0, job.1, packed.as_slice_mut()));
    coder.encode_all(&stream, jobs)?;
    let jobs = zip(&packed, &mut decoded).map(|(from, to)| (from.as_slice(), to.as_slice_mut()));
    coder.decode_all(&stream, jobs)?;
    for ((plan, _, bytes, element), (packed, decoded)) in zip(kept, zip(packed, decoded)) {
        assert!(Some(stream.download(&packed)?) == pack(bytes, element), "encoding {plan:?}");
        assert!(stream.download(&decoded)? == *bytes, "decoding {plan:?}");
    }
    Ok(())
}

seeded_on_both_drivers!(random_objects_pack_as_on_the_cpu, 8);
fn random_objects_pack_as_on_the_cpu(gpu: &Gpu, seed: u64) -> Result<()> {
    let random = &mut Rng::with_seed(seed);
    let object = |(index, element)| (mixture(random, element, 1 + index % 3), element);
    check_batch(gpu, &zip(seed as usize.., ELEMENTS).map(object).collect::<Vec<_>>())
}

on_both_drivers!(large_tiny_and_many_objects_share_a_batch);
fn large_tiny_and_many_objects_share_a_batch(gpu: &Gpu) -> Result<()> {
    let random = &mut Rng::with_seed(1);
    let mut large = mixture(random, Element::U16, 3);
    large.resize(131 * BLOCK + 9, 7);
    let mut objects = vec![(large, Element::U16), (noise(random, 70 * BLOCK), Element::Unknown)];
    objects.extend((0..1100).map(|i| (vec![i as u8; 58 + i % 140], Element::F32)));
    check_batch(gpu, &objects)
}

seeded_on_both_drivers!(damaged_bytes_decode_within_their_buffers, 8);
fn damaged_bytes_decode_within_their_buffers(gpu: &Gpu, seed: u64) -> Result<()> {
    const MARGIN: usize = 256;
    let (coder, stream) = (Coder::new(&gpu.context)?, gpu.stream()?);
    let random = &mut Rng::with_seed(seed);
    for element in ELEMENTS.repeat(2) {
        let (mut raw, packed) = damaged(random, element);
        let (source, inside) = (stream.upload(&packed)?, MARGIN..MARGIN + raw.len());
        let mut target = stream.upload(&vec![0xa5_u8; raw.len() + 2 * MARGIN])?;
        let queued =
            coder.decode_all(&stream, [(source.as_slice(), target.slice_mut(inside.clone())?)]);
        let mut outside = stream.download(&target)?;
        let decoded: Vec<_> = outside.drain(inside).collect();
        assert_eq!(outside, [0xa5; 2 * MARGIN]);
        match decode(&packed, &mut raw) {
            Ok(()) => assert!(queued.is_ok() && decoded == raw, "{element:?}"),
            Err(_) => assert!(queued.err().is_none_or(|error| error.kind() == ErrorKind::Corrupt)),
        }
    }
    Ok(())
}

on_both_drivers!(bytes_that_changed_since_their_plan_pack_as_they_are_or_into_zeros);
fn bytes_that_changed_since_their_plan_pack_as_they_are_or_into_zeros(gpu: &Gpu) -> Result<()> {
    let (coder, stream) = (Coder::new(&gpu.context)?, gpu.stream()?);
    let numbers = |most: u64| bytes_of(Element::U32, (0..4099).map(|i| i * i % most));
    let plan = plan(&numbers(251), Element::U32).unwrap();
    let zeros = vec![0; plan.packed_len()];
    let same_length = pack(&numbers(241), Element::U32).unwrap();
    for (most, expected) in [(3, &zeros), (65_521, &zeros), (241, &same_length)] {
        let (raw, mut packed) = (stream.upload(&numbers(most))?, stream.alloc(plan.packed_len())?);
        coder.encode_all(&stream, [(plan, raw.as_slice(), packed.as_slice_mut())])?;
        assert!(stream.download(&packed)? == *expected);
    }
    Ok(())
}

on_both_drivers!(pinned_memory_is_encoded_and_decoded_in_place_without_a_wait);
fn pinned_memory_is_encoded_and_decoded_in_place_without_a_wait(gpu: &Gpu) -> Result<()> {
    let (coder, stream) = (Coder::new(&gpu.context)?, gpu.stream()?);
    let bytes = weights(&mut Rng::with_seed(2), Element::Bf16, 9001);
    let (raw, mut decoded) = (stream.upload(&bytes)?, stream.alloc(bytes.len())?);
    let plan = coder.plan_all(&stream, &[(raw.as_slice(), Element::Bf16)])?[0].unwrap();
    let mut packed = gpu.context.alloc_pinned::<u8>(plan.packed_len())?;

    let stall = Stall::new(&stream)?;
    coder.encode_all(&stream, [(plan, raw.as_slice(), packed.as_slice_mut())])?;
    coder.decode_all(&stream, [(packed.as_slice(), decoded.as_slice_mut())])?;
    assert!(!stream.is_idle()? || custrata_testkit::is_sanitized());
    drop(stall);
    assert!(Some(packed.read()?.to_vec()) == pack(&bytes, Element::Bf16));
    assert!(stream.download(&decoded)? == bytes);
    Ok(())
}

on_both_drivers!(unaligned_buffers_and_wrong_lengths_are_refused);
fn unaligned_buffers_and_wrong_lengths_are_refused(gpu: &Gpu) -> Result<()> {
    let (coder, stream) = (Coder::new(&gpu.context)?, gpu.stream()?);
    let (zeros, mut target) = (stream.zeros::<u8>(1032)?, stream.zeros::<u8>(1032)?);
    let (aligned, unaligned) = (zeros.slice(..1024)?, zeros.slice(8..)?);
    let plans = coder.plan_all(&stream, &[(unaligned, Element::U8), (aligned, Element::U8)])?;
    let [None, Some(plan)] = plans[..] else { panic!("{plans:?}") };
    let errors = [
        coder.encode_all(&stream, [(plan, unaligned, target.slice_mut(..32)?)]),
        coder.encode_all(&stream, [(plan, aligned, target.slice_mut(8..40)?)]),
        coder.encode_all(&stream, [(plan, aligned, target.slice_mut(..24)?)]),
        coder.decode_all(&stream, [(unaligned, target.slice_mut(..1024)?)]),
        coder.decode_all(&stream, [(aligned, target.slice_mut(8..)?)]),
    ];
    assert_eq!(errors.map(|error| error.unwrap_err().kind()), [ErrorKind::InvalidInput; 5]);
    Ok(())
}
