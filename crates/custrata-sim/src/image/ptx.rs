//! Reads kernel signatures and variables out of PTX, in one pass.

use std::iter::Peekable;

use super::{Code, Signature, Variable, volume};

fn ends_word(c: char) -> bool {
    matches!(c, '=' | '(' | ')' | '{' | '}' | '[' | ']' | ',' | ';' | '/') || c.is_whitespace()
}

/// Words and punctuation marks, without comments and strings.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            self.0 = self.0.trim_start();
            let (open, close) = match self.0.as_bytes() {
                [b'/', b'/', ..] => (2, "\n"),
                [b'/', b'*', ..] => (2, "*/"),
                [b'"', ..] => (1, "\""),
                _ => break,
            };
            self.0 = self.0[open..].split_once(close)?.1;
        }
        let first = self.0.chars().next()?;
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
pub(super) fn parse(text: &str) -> Option<Code> {
    let mut tokens = Tokens(text).peekable();
    tokens.next_if_eq(&".version")?;
    let ptx_major = tokens.next()?.split('.').next()?.parse().ok()?;
    let (mut code, mut is_extern) = (Code { ptx_major, ..Code::default() }, false);
    while let Some(token) = tokens.next() {
        match token {
            ".target" => {
                let digits = tokens.next()?.strip_prefix("sm_")?;
                code.target = digits.trim_end_matches(char::is_alphabetic).parse().ok()?;
            }
            ".entry" => code.kernels.push(entry(&mut tokens)?),
            ".func" if is_extern => code.expected.push(function_name(&mut tokens)?),
            ".func" => code.defined.push(function_name(&mut tokens)?),
            // Texture references, among others, have no size, and are passed over.
            ".global" | ".const" if !is_extern => {
                code.variables.extend(variable(&mut tokens, token == ".const"));
            }
            _ => {}
        }
        is_extern = token == ".extern";
    }
    (code.target > 0).then_some(code)
}

/// Reads `[(RESULT)] name`.
fn function_name(tokens: &mut Cursor<'_>) -> Option<String> {
    if tokens.next_if_eq(&"(").is_some() {
        tokens.find(|token| *token == ")")?;
    }
    tokens.next().map(String::from)
}

/// Reads a declaration and `[= VALUES]`. Values that are addresses read as 0.
fn variable(tokens: &mut Cursor<'_>, is_constant: bool) -> Option<Variable> {
    let Declaration { name, size, element, .. } = declaration(tokens)?;
    let (mut initial, mut is_due) = (Vec::new(), true);
    if tokens.next_if_eq(&"=").is_some() {
        while let Some(token) = tokens.next_if(|token| *token != ";") {
            if is_due && token != "{" {
                let value = literal(token).filter(|_| tokens.peek() != Some(&"(")).unwrap_or(0);
                initial.extend(value.to_le_bytes().into_iter().take(element));
            }
            is_due = matches!(token, "," | "{");
        }
    }
    let bytes = if size == 0 { initial.len() } else { size };
    initial.truncate(bytes);
    Some(Variable { name: name.into(), bytes, initial, is_constant })
}

/// The bits of an integer, or of a float in hexadecimal.
fn literal(token: &str) -> Option<i128> {
    let hexadecimal = token.strip_prefix('0').and_then(|rest| rest.strip_prefix(['x', 'f', 'd']));
    hexadecimal.map_or_else(|| token.parse(), |digits| i128::from_str_radix(digits, 16)).ok()
}

fn entry(tokens: &mut Cursor<'_>) -> Option<Signature> {
    let mut signature = Signature { name: tokens.next()?.into(), ..Signature::default() };
    let mut parameter_bytes = 0;
    let mut depth = 0_usize;
    loop {
        match tokens.next()? {
            ".param" if depth == 0 => {
                signature.parameters.push(declaration(tokens)?.place(&mut parameter_bytes)?);
            }
            ".maxntid" | ".reqntid" => signature.max_threads = Some(volume(extents(tokens)?)),
            ".reqnctapercluster" => signature.cluster = Some(extents(tokens)?),
            ".explicitcluster" => signature.needs_cluster = true,
            ".shared" => _ = declaration(tokens)?.place(&mut signature.static_shared_bytes)?,
            "{" => depth += 1,
            "}" if depth <= 1 => return (depth == 1).then_some(signature),
            "}" => depth -= 1,
            _ => {}
        }
    }
}

/// Reads `X[, Y[, Z]]`.
fn extents(tokens: &mut Cursor<'_>) -> Option<[u32; 3]> {
    let mut extents = [1; 3];
    for extent in &mut extents {
        *extent = tokens.next()?.parse().ok()?;
        if tokens.next_if_eq(&",").is_none() {
            break;
        }
    }
    Some(extents)
}

struct Declaration<'a> {
    name: &'a str,
    size: usize,
    /// The size of one element.
    element: usize,
    alignment: usize,
}

impl Declaration<'_> {
    /// Lays the variable out after `end`, and returns its offset and size.
    fn place(&self, end: &mut usize) -> Option<(usize, usize)> {
        let offset = end.checked_next_multiple_of(self.alignment)?;
        *end = offset.checked_add(self.size)?;
        Some((offset, self.size))
    }
}

/// Reads `[.align N] .TYPE [qualifiers] name[N]...`.
fn declaration<'a>(tokens: &mut Cursor<'a>) -> Option<Declaration<'a>> {
    let (mut element, mut alignment) = (None, None);
    while let Some(word) = tokens.next_if(|word| word.starts_with('.')) {
        if word.ends_with(".align") {
            let value = tokens.next()?.parse().ok()?;
            // After the type, it is the alignment of what a pointer points to.
            alignment = alignment.or(element.is_none().then_some(value));
        } else if word == ".attribute" {
            tokens.find(|token| *token == ")")?;
        } else if let Some(bits) = word.strip_prefix('.')?.strip_prefix(['b', 's', 'u', 'f']) {
            element = element.or(bits.parse::<usize>().ok().map(|bits| bits / 8));
        }
    }
    let name = tokens.next()?;
    let mut size = element?;
    while tokens.next_if_eq(&"[").is_some() {
        let count = tokens.next_if(|word| *word != "]").map_or(Some(0), |n| n.parse().ok())?;
        size = size.checked_mul(count)?;
        tokens.next_if_eq(&"]")?;
    }
    Some(Declaration { name, size, element: element?, alignment: alignment.or(element)? })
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
            ..Signature::default()
        };
        assert_eq!((ptx.target, ptx.kernels), (90, vec![expected]));
    }

    #[test]
    fn variables_have_their_first_values() {
        let text = ".version 8.0 .target sm_70 .global .texref t; .extern .global .u32 other;
            .global .attribute(.managed) .s16 a[]={-2, 0x102}; .const .f32 b = 0f3F800000;
            .global .u64 c[2] = {generic(a), 3}; .global .align 4 .b8 d[6];";
        let variables = parse(text).unwrap().variables;
        let read = variables.iter().map(|it| (&*it.name, it.bytes, &*it.initial, it.is_constant));
        let expected: [(_, _, &[u8], _); 4] = [
            ("a", 4, &[0xfe, 0xff, 2, 1], false),
            ("b", 4, &1.0_f32.to_le_bytes(), true),
            ("c", 16, &(3_u128 << 64).to_le_bytes(), false),
            ("d", 6, &[], false),
        ];
        assert_eq!(read.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_kernel_cut_short_is_refused() {
        let start = KERNEL.find(".entry k").unwrap() + ".entry".len();
        for len in start..KERNEL.len() {
            assert!(parse(&KERNEL[..len]).is_none(), "accepted {len} bytes");
        }
    }
}
