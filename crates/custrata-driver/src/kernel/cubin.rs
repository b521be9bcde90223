//! The parameters that a cubin declares. NVIDIA does not document the format, so a list is used
//! only if its offsets and sizes are consistent.

use std::collections::HashMap;
use std::ffi::CStr;

const SECTION_HEADER_BYTES: usize = 64;
/// A cubin whose sections add up to more than this many times its size is ignored.
const MOST_READINGS: usize = 8;

// The attributes in a kernel's `.nv.info` section.
const PARAMETER: u8 = 0x17;
const BYTES_OF_ALL_PARAMETERS: u8 = 0x19;
const LARGE_PARAMETER: u8 = 0x45;
/// The format of an attribute whose value follows its size.
const SIZED: u8 = 4;

/// A little-endian number in a header, or the largest one if the header ends before it.
pub(super) fn field(bytes: &[u8], at: usize, width: usize) -> u64 {
    let number = |digits: &[u8]| digits.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
    bytes.get(at..at + width).map_or(u64::MAX, number)
}

/// The sizes of each kernel's parameters, by its symbol.
pub(super) fn parameter_sizes(image: &[u8]) -> Option<HashMap<String, Box<[usize]>>> {
    let number = |bytes, at, width| field(bytes, at, width) as usize;
    let contents = |header| image.get(number(header, 24, 8)..)?.get(..number(header, 32, 8));
    let headers = image.get(number(image, 40, 8)..)?.chunks_exact(SECTION_HEADER_BYTES);
    let names = contents(headers.clone().nth(number(image, 62, 2))?)?;
    // Sections can all point at the same bytes, so the total read is bounded.
    let (mut kernels, mut allowance) = (HashMap::new(), MOST_READINGS * image.len());
    for header in headers.take(number(image, 60, 2)) {
        let name = CStr::from_bytes_until_nul(names.get(number(header, 0, 4)..)?).ok()?;
        allowance = allowance.checked_sub(name.count_bytes())?;
        let symbol = name.to_str().ok().and_then(|name| name.strip_prefix(".nv.info."));
        if let Some((symbol, attributes)) = symbol.zip(contents(header)) {
            allowance = allowance.checked_sub(attributes.len())?;
            kernels.extend(declared(attributes).map(|sizes| (symbol.to_owned(), sizes)));
        }
    }
    Some(kernels)
}

fn declared(mut attributes: &[u8]) -> Option<Box<[usize]>> {
    // Each parameter is its number, its offset and its size.
    let (mut parameters, mut total) = (Vec::new(), None);
    while let [format, id, low, high, rest @ ..] = attributes {
        let operand = u16::from_le_bytes([*low, *high]);
        let value;
        (value, attributes) =
            rest.split_at_checked(if *format == SIZED { operand.into() } else { 0 })?;
        let sized = |size| (field(value, 4, 2), field(value, 6, 2), size);
        match *id {
            PARAMETER => parameters.push(sized(field(value, 8, 4) >> 18)),
            LARGE_PARAMETER => parameters.push(sized(field(value, 8, 2))),
            BYTES_OF_ALL_PARAMETERS => total = Some(u64::from(operand)),
            _ => {}
        }
    }
    parameters.sort_unstable();
    let &(_, offset, size) = parameters.last()?;
    let is_numbered = (0..).zip(&parameters).all(|(place, (number, ..))| place == *number);
    let adds_up = is_numbered && offset.checked_add(size)? == total?;
    adds_up.then(|| parameters.iter().map(|&(.., size)| size as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parameter(number: u8, offset: u8, size: u8) -> Vec<u8> {
        vec![SIZED, PARAMETER, 12, 0, 0, 0, 0, 0, number, 0, offset, 0, 0, 0xf0, size << 2 | 1, 0]
    }

    #[test]
    fn a_list_is_believed_only_if_it_adds_up() {
        let total = vec![3, BYTES_OF_ALL_PARAMETERS, 12, 0];
        let parts = [total, parameter(1, 8, 4), parameter(0, 0, 8)];
        let whole = parts.concat();
        assert_eq!(declared(&whole).as_deref(), Some(&[8, 4][..]));
        for missing in 0..parts.len() {
            let others = [&parts[..missing], &parts[missing + 1..]].concat();
            assert_eq!(declared(&others.concat()), None, "without part {missing}");
        }
        for len in 0..whole.len() {
            assert_eq!((declared(&whole[..len]), parameter_sizes(&whole[..len])), (None, None));
        }
    }
}
