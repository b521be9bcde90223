//! custrata's own trace lines: `+BYTES [sSTREAM] [#LABEL]` and `-N [sSTREAM]`.

use super::trace::{Ending, Problem, Trace, excerpt, is_spreadsheet_error};

/// Says whether a last line without a line ending is complete.
pub fn ending(line: &str, trace: &Trace) -> Ending {
    let line = line.trim_start();
    let number = |sign| line.strip_prefix(sign).and_then(whole_number);
    let is_live = |number: u64| trace.blocks[number as usize].freed_at.is_none();
    match number('-') {
        // More digits would also have named an allocation.
        Some(number @ 1..) if number.saturating_mul(10) < trace.blocks.len() as u64 => {
            if is_live(number) { Ending::Doubtful } else { Ending::Torn }
        }
        _ if number('+').is_some() => Ending::Doubtful,
        _ if ["+", "-"].contains(&line) || line.ends_with(" s") && !line.contains('#') => {
            Ending::Torn
        }
        _ => Ending::Whole,
    }
}

pub fn read(line: &str, trace: &mut Trace) -> Result<(), Problem> {
    let malformed =
        || format!("{} is not an event; write +BYTES to allocate, or -N to free", excerpt(line));
    if is_spreadsheet_error(line.trim()) {
        return Err(format!("{} is a spreadsheet's error; use the original trace", excerpt(line)));
    }
    let (event, label) = line.trim().split_once('#').unwrap_or((line.trim(), ""));
    let (sign, rest) = event.split_at_checked(1).ok_or_else(malformed)?;
    let mut words = rest.split_whitespace();
    let number = words.next().and_then(whole_number).ok_or_else(malformed)?;
    let stream =
        |word: &str| word.strip_prefix(['s', 'S']).and_then(whole_number).ok_or_else(malformed);
    let stream = words.next().map(stream).transpose()?.map(|number| number.to_string());
    match (sign, words.next()) {
        ("+", None) => trace
            .allocate(number, stream.as_deref().unwrap_or("0"), &unescape(label.trim()))
            .map(drop),
        ("-", None) => trace.free(number as usize, stream.as_deref()),
        _ => Err(malformed()),
    }
}

/// A number that overflows reads as `u64::MAX`, so the caller reports it as too large, not malformed.
fn whole_number(word: &str) -> Option<u64> {
    let digits = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| word.parse().unwrap_or(u64::MAX))
}

/// Undoes the recorder's escapes. Any other backslash is itself.
fn unescape(mut label: &str) -> String {
    let mut text = String::new();
    while let Some((plain, escaped)) = label.split_once('\\') {
        let simple = [("\\", '\\'), ("n", '\n'), ("r", '\r'), ("t", '\t'), ("0", '\0')];
        let simple = simple.iter().find_map(|(code, c)| Some((*c, escaped.strip_prefix(code)?)));
        let numbered = || {
            let digits = escaped.strip_prefix("u{")?;
            let end = digits.bytes().take(7).position(|byte| byte == b'}')?;
            Some((
                char::from_u32(u32::from_str_radix(&digits[..end], 16).ok()?)?,
                &digits[end + 1..],
            ))
        };
        let (character, rest) = simple.or_else(numbered).unwrap_or(('\\', escaped));
        text.extend(plain.chars().chain([character]));
        label = rest;
    }
    text + label
}
