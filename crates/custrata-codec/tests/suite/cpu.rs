//! The format and the plans, on the CPU.

use custrata_codec::{Element, decode, encode, plan};
use custrata_driver::ErrorKind;
use fastrand::Rng;

use crate::data::{BLOCK, ELEMENTS, bytes_of, damaged, mixture, noise, pack, weights};

/// Checks that `raw` comes back, and gives how many times smaller it was.
fn ratio(raw: &[u8], element: Element) -> Option<f64> {
    let (packed, mut decoded) = (pack(raw, element)?, vec![0xa5; raw.len()]);
    decode(&packed, &mut decoded).unwrap();
    assert!(decoded == raw, "{} bytes of {element:?} changed", raw.len());
    Some(raw.len() as f64 / packed.len() as f64)
}

#[test]
fn every_type_comes_back_exactly() {
    let random = &mut Rng::with_seed(1);
    for element in ELEMENTS {
        let ratios = (0..60).filter_map(|i| ratio(&mixture(random, element, 1 + i % 3), element));
        assert!(ratios.inspect(|&ratio| assert!(ratio > 1.05)).count() >= 5, "{element:?}");
    }
}

#[test]
fn an_object_of_many_pieces_comes_back() {
    assert!(ratio(&mixture(&mut Rng::with_seed(2), Element::I32, 150), Element::I32).is_some());
}

#[test]
fn weights_pack_close_to_the_entropy_of_their_exponents() {
    let random = &mut Rng::with_seed(3);
    for (element, least) in [(Element::Bf16, 1.48), (Element::F32, 1.19)] {
        let ratio = ratio(&weights(random, element, 1 << 16), element).unwrap();
        assert!(ratio > least, "{element:?}: {ratio}");
    }
}

#[test]
fn integers_take_the_bits_of_their_range_or_of_their_steps() {
    let random = &mut Rng::with_seed(4);
    let mut packed_len = |value: &mut dyn FnMut(u64, &mut Rng) -> u64| {
        let raw = bytes_of(Element::I64, (0..1024).map(|i| value(i, random)));
        pack(&raw, Element::I64).unwrap().len()
    };
    assert_eq!(packed_len(&mut |_, random| random.i64(-8..8) as u64), 32 + 1024 * 4 / 8);
    assert_eq!(packed_len(&mut |i, random| i * 1000 + random.u64(..2)), 40 + 1024 * 2 / 8);
    assert_eq!(packed_len(&mut |i, _| u64::MAX - 7 * i), 40);
}

#[test]
fn a_block_of_one_value_takes_only_its_entry() {
    for element in ELEMENTS {
        let raw = bytes_of(element, vec![0x7ff8_dead_7fc1_ffc1; 4 * BLOCK]);
        assert_eq!(pack(&raw, element).unwrap().len(), 16 + raw.len() / BLOCK * 16);
    }
}

#[test]
fn what_would_not_shrink_has_no_plan() {
    let raw = noise(&mut Rng::with_seed(5), 8 * BLOCK);
    for element in ELEMENTS {
        assert_eq!(plan(&raw, element), None);
        assert_eq!((plan(&[], element), plan(&[0; 63], element)), (None, None));
    }
    let small_numbers: Vec<_> = raw.iter().map(|byte| byte % 4).collect();
    assert_eq!(plan(&small_numbers, Element::Unknown), None);
}

#[test]
fn a_plan_for_other_bytes_is_refused() {
    let numbers = |most: u64| bytes_of(Element::U32, (0..4096).map(|i| i * i % most));
    let plan = plan(&numbers(251), Element::U32).unwrap();
    for raw in [numbers(3), numbers(65_521), vec![0; 64]] {
        let error = encode(plan, &raw, &mut vec![0; plan.packed_len()]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_wrong_length_is_damage() {
    let raw = weights(&mut Rng::with_seed(6), Element::Bf16, 5000);
    let packed = pack(&raw, Element::Bf16).unwrap();
    let whole = packed.len();
    for (packed_len, raw_len) in [(whole, 9999), (whole, 0), (whole - 1, 10_000), (0, 10_000)] {
        let error = decode(&packed[..packed_len], &mut vec![0; raw_len]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
    }
}

#[test]
fn damage_gives_an_error_or_other_values_but_never_a_panic() {
    let random = &mut Rng::with_seed(7);
    let errors = ELEMENTS.repeat(30).into_iter().filter_map(|element| {
        let (mut raw, packed) = damaged(random, element);
        decode(&packed, &mut raw).err()
    });
    assert!(errors.inspect(|error| assert_eq!(error.kind(), ErrorKind::Corrupt)).count() > 100);
}
