//! Literals and constant expressions.

use super::lexer::Lexer;
use super::{Literal, Parsed};

pub(super) fn integer(token: &str) -> Option<u64> {
    let digits = token.strip_suffix('U').unwrap_or(token);
    match digits.as_bytes() {
        b"WARP_SZ" => Some(32),
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2).ok(),
        [b'0', ..] => u64::from_str_radix(digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}

fn literal(token: &str) -> Option<Literal> {
    match token.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&token[2..], 16).ok().map(Literal::Single),
        [b'0', b'd' | b'D', ..] => u64::from_str_radix(&token[2..], 16).ok().map(Literal::Double),
        _ if let Some(value) = integer(token) => Some(Literal::Integer(value)),
        [b'0'..=b'9' | b'.', ..] if token.contains(['.', 'e', 'E']) => {
            token.parse().ok().map(|value: f64| Literal::Double(value.to_bits()))
        }
        _ => None,
    }
}

/// By rising precedence.
const OPERATORS: [&[&str]; 6] =
    [&["|"], &["^"], &["&"], &["<<", ">>"], &["+", "-"], &["*", "/", "%"]];

impl Lexer<'_> {
    pub(super) fn expression(&mut self) -> Parsed<Literal> {
        self.binary(0)
    }

    pub(super) fn integer_expression(&mut self) -> Parsed<u64> {
        match self.expression()? {
            Literal::Integer(value) => Ok(value),
            _ => Err(self.error("an integer is needed here")),
        }
    }

    fn binary(&mut self, least: usize) -> Parsed<Literal> {
        let mut left = self.unary()?;
        while let Some(level) =
            (least..OPERATORS.len()).find(|&n| OPERATORS[n].contains(&self.token))
        {
            let operator = self.next();
            let (Literal::Integer(a), Literal::Integer(b)) = (left, self.binary(level + 1)?) else {
                return Err(self.error(format!("`{operator}` needs integers")));
            };
            left = Literal::Integer(match operator {
                "|" => a | b,
                "^" => a ^ b,
                "&" => a & b,
                "<<" => a.wrapping_shl(b as u32),
                ">>" => (a as i64).wrapping_shr(b as u32) as u64,
                "+" => a.wrapping_add(b),
                "-" => a.wrapping_sub(b),
                "*" => a.wrapping_mul(b),
                _ if b == 0 => return Err(self.error("a constant is divided by zero")),
                "/" => (a as i64).wrapping_div(b as i64) as u64,
                _ => a % b,
            });
        }
        Ok(left)
    }

    fn unary(&mut self) -> Parsed<Literal> {
        if !matches!(self.token, "(" | "+" | "-" | "~" | "!") {
            let value = literal(self.token).ok_or_else(|| self.expected("an operand"))?;
            self.next();
            return Ok(value);
        }
        self.descend()?;
        let operator = self.next();
        let value = if operator == "(" { self.expression() } else { self.unary() }?;
        self.ascend();
        Ok(match (operator, value) {
            ("(", _) => self.expect(")").map(|()| value)?,
            ("+", _) => value,
            ("-", Literal::Integer(n)) => Literal::Integer(n.wrapping_neg()),
            ("-", Literal::Single(bits)) => Literal::Single(bits ^ 1 << 31),
            ("-", Literal::Double(bits)) => Literal::Double(bits ^ 1 << 63),
            ("~", Literal::Integer(n)) => Literal::Integer(!n),
            (_, Literal::Integer(n)) => Literal::Integer(u64::from(n == 0)),
            _ => return Err(self.error(format!("`{operator}` needs an integer"))),
        })
    }
}
