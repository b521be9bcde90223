//! Words, strings and punctuation marks, one at a time.

use super::{ParseError, Parsed};

/// How deep blocks, lists and expressions may nest, which bounds the stack and the search for a name.
const MAX_NESTING: u32 = 100;

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    rest: &'a str,
    /// Empty at the end of the text. An unclosed comment or string is one token that nothing accepts.
    pub(super) token: &'a str,
    pub(super) line: u32,
    depth: u32,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

pub(super) fn is_name(token: &str) -> bool {
    token.bytes().next().is_some_and(|first| is_in_word(first) && !first.is_ascii_digit())
}

/// A directive ends at the next dot, whereas an opcode or a number goes on.
fn word_length(bytes: &[u8]) -> usize {
    let is_decimal = bytes[0].is_ascii_digit()
        && !matches!(bytes.get(1), Some(b'x' | b'f' | b'd' | b'X' | b'F' | b'D'));
    let mut len = 1;
    loop {
        len += match bytes[len..] {
            [byte, ..] if is_in_word(byte) => 1,
            [b'.', ..] if bytes[0] != b'.' => 1,
            [b':', b':', ..] => 2,
            [b'+' | b'-', ..] if is_decimal && bytes[len - 1].eq_ignore_ascii_case(&b'e') => 1,
            _ => return len,
        };
    }
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text, token: "", line: 1, depth: 0 };
        lexer.next();
        lexer
    }

    /// Takes the current token.
    pub(super) fn next(&mut self) -> &'a str {
        let len = loop {
            let bytes = self.rest.as_bytes();
            let skipped = match bytes {
                [] | [0, ..] => break 0,
                [b' ' | b'\t'..=b'\r', ..] => 1,
                [b'/', b'/', ..] | [b'#', ..] => self.rest.find('\n').unwrap_or(bytes.len()),
                [b'/', b'*', ..] => match self.rest[2..].find("*/") {
                    Some(len) => len + 4,
                    None => break bytes.len(),
                },
                [b'"', ..] => break self.rest[1..].find('"').map_or(bytes.len(), |len| len + 2),
                [b'<', b'<', ..] | [b'>', b'>', ..] => break 2,
                [first, ..] if is_in_word(*first) || *first == b'.' => break word_length(bytes),
                _ => break self.rest.chars().next().map_or(0, char::len_utf8),
            };
            let lines = bytes[..skipped].iter().filter(|&&byte| byte == b'\n').count();
            self.line = self.line.saturating_add(lines as u32);
            self.rest = &self.rest[skipped..];
        };
        let (token, rest) = self.rest.split_at(len);
        self.rest = rest;
        std::mem::replace(&mut self.token, token)
    }

    /// The token after the current one.
    pub(super) fn second(&self) -> &'a str {
        let mut ahead = self.clone();
        ahead.next();
        ahead.token
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        let is_there = self.token == token;
        if is_there {
            self.next();
        }
        is_there
    }

    pub(super) fn expect(&mut self, token: &str) -> Parsed {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub(super) fn name(&mut self) -> Parsed<&'a str> {
        if is_name(self.token) { Ok(self.next()) } else { Err(self.expected("a name")) }
    }

    pub(super) fn count(&mut self) -> Parsed<u32> {
        let count = super::expression::integer(self.token).and_then(|n| u32::try_from(n).ok());
        let count = count.ok_or_else(|| self.expected("a number below 2^32"))?;
        self.next();
        Ok(count)
    }

    /// Passes over everything up to `end`, and that too.
    pub(super) fn skip_past(&mut self, end: &str) -> Parsed {
        while self.token != end && !self.token.is_empty() {
            self.next();
        }
        self.expect(end)
    }

    /// Goes one level deeper, until [`Lexer::ascend`].
    pub(super) fn descend(&mut self) -> Parsed {
        self.depth += 1;
        match self.depth > MAX_NESTING {
            true => Err(self.error(format!("it is nested more than {MAX_NESTING} deep"))),
            false => Ok(()),
        }
    }

    pub(super) fn ascend(&mut self) {
        self.depth -= 1;
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> ParseError {
        ParseError { line: self.line, problem: problem.into() }
    }

    pub(super) fn expected(&self, what: &str) -> ParseError {
        match self.token {
            "" => self.error(format!("syntax error: expected {what}, but the text ends")),
            found => self.error(format!("syntax error: expected {what}, found `{found:.40}`")),
        }
    }
}
