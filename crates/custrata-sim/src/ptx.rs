//! Reads kernel signatures out of PTX, in one pass. Instructions are not interpreted.

use std::iter::Peekable;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) name: Arc<str>,
    /// Offset and size.
    pub(crate) parameters: Vec<(usize, usize)>,
    pub(crate) static_shared_bytes: usize,
    /// From `__launch_bounds__`.
    pub(crate) max_threads: Option<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Ptx {
    /// The lowest compute capability, as `10 * major + minor`.
    pub(crate) target: usize,
    pub(crate) kernels: Vec<Signature>,
}

const PUNCTUATION: [char; 8] = ['(', ')', '{', '}', '[', ']', ',', ';'];

/// Words and punctuation marks, without comments and strings.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            self.0 = self.0.trim_start();
            let skipped =
                [("//", "\n"), ("/*", "*/"), ("\"", "\"")].into_iter().find_map(|(open, close)| {
                    Some(self.0.strip_prefix(open)?.split_once(close).unzip().1)
                });
            match skipped {
                Some(rest) => self.0 = rest?,
                None => break,
            }
        }
        let first = self.0.chars().next()?;
        let ends_word = |c: char| c.is_whitespace() || c == '/' || PUNCTUATION.contains(&c);
        let len = match ends_word(first) {
            true => first.len_utf8(),
            false => self.0.find(ends_word).unwrap_or(self.0.len()),
        };
        let (token, rest) = self.0.split_at(len);
        self.0 = rest;
        Some(token)
    }
}

type Cursor<'a> = Peekable<Tokens<'a>>;

/// `None` if the text is not PTX.
pub(crate) fn parse(text: &str) -> Option<Ptx> {
    let mut tokens = Tokens(text).peekable();
    tokens.next_if_eq(&".version")?;
    let mut ptx = Ptx::default();
    while let Some(token) = tokens.next() {
        match token {
            ".target" => {
                let digits = tokens.next()?.strip_prefix("sm_")?;
                ptx.target = digits.trim_end_matches(char::is_alphabetic).parse().ok()?;
            }
            ".entry" => ptx.kernels.push(entry(&mut tokens)?),
            _ => {}
        }
    }
    (ptx.target > 0).then_some(ptx)
}

fn entry(tokens: &mut Cursor<'_>) -> Option<Signature> {
    let mut signature = Signature { name: tokens.next()?.into(), ..Signature::default() };
    let mut parameter_bytes = 0;
    let mut depth = 0_usize;
    loop {
        match tokens.next()? {
            ".param" if depth == 0 => {
                signature.parameters.push(variable(tokens)?.place(&mut parameter_bytes)?);
            }
            ".maxntid" | ".reqntid" => signature.max_threads = Some(product(tokens)?),
            ".shared" => _ = variable(tokens)?.place(&mut signature.static_shared_bytes)?,
            "{" => depth += 1,
            "}" if depth <= 1 => return (depth == 1).then_some(signature),
            "}" => depth -= 1,
            _ => {}
        }
    }
}

fn product(tokens: &mut Cursor<'_>) -> Option<usize> {
    let mut product: usize = tokens.next()?.parse().ok()?;
    while tokens.next_if_eq(&",").is_some() {
        product = product.checked_mul(tokens.next()?.parse().ok()?)?;
    }
    Some(product)
}

struct Variable {
    size: usize,
    alignment: usize,
}

impl Variable {
    /// Lays the variable out after `end`, and returns its offset and size.
    fn place(&self, end: &mut usize) -> Option<(usize, usize)> {
        let offset = end.checked_next_multiple_of(self.alignment)?;
        *end = offset.checked_add(self.size)?;
        Some((offset, self.size))
    }
}

/// Reads `[.align N] .TYPE [qualifiers] name[N]...`.
fn variable(tokens: &mut Cursor<'_>) -> Option<Variable> {
    let (mut element, mut alignment) = (None, None);
    while let Some(word) = tokens.next_if(|word| word.starts_with('.')) {
        if word.ends_with(".align") {
            let value = tokens.next()?.parse().ok()?;
            // After the type, it is the alignment of what a pointer points to.
            alignment = alignment.or(element.is_none().then_some(value));
        } else if let Some(bits) = word.strip_prefix('.')?.strip_prefix(['b', 's', 'u', 'f']) {
            element = element.or(bits.parse::<usize>().ok().map(|bits| bits / 8));
        }
    }
    let _name = tokens.next()?;
    let mut size = element?;
    while tokens.next_if_eq(&"[").is_some() {
        let count = tokens.next_if(|word| *word != "]").map_or(Some(0), |n| n.parse().ok())?;
        size = size.checked_mul(count)?;
        tokens.next_if_eq(&"]")?;
    }
    Some(Variable { size, alignment: alignment.or(element)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = "// .entry not_this(\r\n.version 8.0\n.target sm_90a\n/* } */
        .visible .entry k(.param .u32 a, .param .u64 .ptr .global .align 4 b,
            .param .align 16 .b8 c[24], .param .u8 d) .maxntid 64, 2, 1
        { .shared .align 4 .b8 tile[4][4]; { .param .b64 call; } ld.shared.f32 %f1, [tile]; }";

    #[test]
    fn parameters_are_laid_out_as_the_driver_does() {
        let ptx = parse(KERNEL).unwrap();
        let expected = Signature {
            name: "k".into(),
            parameters: vec![(0, 4), (8, 8), (16, 24), (40, 1)],
            static_shared_bytes: 16,
            max_threads: Some(128),
        };
        assert_eq!((ptx.target, ptx.kernels), (90, vec![expected]));
    }

    #[test]
    fn a_kernel_cut_short_is_refused() {
        let start = KERNEL.find(".entry k").unwrap() + ".entry".len();
        for len in start..KERNEL.len() {
            assert!(parse(&KERNEL[..len]).is_none(), "accepted {len} bytes");
        }
    }
}
