//! The type of a stored buffer's elements, as far as opening it under another type must be refused.

use std::any::{TypeId, type_name};

use super::Meta;

/// The kind of number that an element is, or is an array of. [`Meta`] has the element's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Element {
    /// Each has its width in bytes.
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bfloat16,
    /// An array of bytes, or a type whose name says nothing reliable, such as a struct.
    Opaque,
}

/// The primitive numbers: their tags, and the ids of the type and of its common arrays.
macro_rules! primitives {
    ($($kind:ident: $($type:ident)*;)*) => {
        [$($((stringify!($type), Element::$kind(size_of::<$type>()), primitives!(@ids $type, 1 2 3 4 8 16)),)*)*]
    };
    (@ids $type:ident, $($len:literal)*) => {
        [TypeId::of::<$type>(), $(TypeId::of::<[$type; $len]>()),*]
    };
}

static PRIMITIVES: [(&str, Element, [TypeId; 7]); 14] = primitives! {
    Unsigned: u8 u16 u32 u64 u128 usize;
    Signed: i8 i16 i32 i64 i128 isize;
    Float: f32 f64;
};

impl Element {
    /// `None` for `half`'s numbers and for most arrays, whose ids this crate cannot name.
    fn of_type(id: TypeId) -> Option<Self> {
        let (_, number, [scalar, ..]) = PRIMITIVES.iter().find(|(.., ids)| ids.contains(&id))?;
        Some(if id == *scalar { *number } else { number.in_array() })
    }

    /// Reads tags such as `f32`, `f32[2,3]`, `[[f32; 2]; 3]` and `half::bfloat::bf16`.
    fn of_tag(Meta { element_size, tag }: &Meta) -> Self {
        let path = tag.trim_start_matches('[').split(['[', ';']).next().unwrap_or_default();
        let (number, count) = match path.rsplit("::").next().unwrap_or_default() {
            "f16" => (Self::Float(2), 1),
            "bf16" => (Self::Bfloat16, 1),
            "complex32" => (Self::Float(2), 2),
            "complex64" => (Self::Float(4), 2),
            "complex128" => (Self::Float(8), 2),
            name => {
                let primitive = PRIMITIVES.iter().find(|(tag, ..)| *tag == name);
                (primitive.map_or(Self::Opaque, |(_, number, _)| *number), 1)
            }
        };
        let (size, each) = (*element_size as usize, number.width() * count);
        // A user's own type may have a number's name and another size.
        match tag.starts_with('[') {
            true if size.is_multiple_of(each) => number.in_array(),
            false if size == each => number,
            _ => Self::Opaque,
        }
    }

    fn width(self) -> usize {
        match self {
            Self::Unsigned(width) | Self::Signed(width) | Self::Float(width) => width,
            Self::Bfloat16 => 2,
            Self::Opaque => 1,
        }
    }

    fn in_array(self) -> Self {
        if self == Self::Unsigned(1) { Self::Opaque } else { self }
    }
}

impl Meta {
    /// Describes elements of type `T`.
    pub(crate) fn of<T: 'static>() -> Self {
        let primitive = PRIMITIVES.iter().find(|(.., ids)| ids[0] == TypeId::of::<T>());
        let tag = primitive.map_or(type_name::<T>(), |(tag, ..)| tag);
        Self { element_size: size_of::<T>() as u32, tag: tag.into() }
    }

    /// What a flush writes once these elements are opened as `T`, or `None` if they may not be.
    pub(crate) fn opened_as<T: 'static>(&self) -> Option<Self> {
        let own = Self::of::<T>();
        let wanted = Element::of_type(TypeId::of::<T>()).unwrap_or_else(|| Element::of_tag(&own));
        match (Element::of_tag(self), wanted) {
            _ if self.element_size != own.element_size => None,
            (Element::Opaque, _) | (_, Element::Opaque) => Some(own),
            // It keeps the shape that another language gave it.
            (found, wanted) => (found == wanted).then(|| self.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    struct Point(#[expect(dead_code, reason = "only its size counts")] [f32; 2]);

    fn opens<T: 'static>(tag: &str) -> bool {
        Meta { element_size: size_of::<T>() as u32, tag: tag.into() }.opened_as::<T>().is_some()
    }

    fn reopens<Stored: 'static, T: 'static>() -> bool {
        Meta::of::<Stored>().opened_as::<T>().is_some()
    }

    #[test]
    fn tags_are_those_of_format_1() {
        let metas = [
            Meta::of::<u8>(),
            Meta::of::<isize>(),
            Meta::of::<[f32; 2]>(),
            Meta::of::<f16>(),
            Meta::of::<bf16>(),
        ];
        let expected = ["u8", "isize", "[f32; 2]", "half::binary16::f16", "half::bfloat::bf16"];
        assert_eq!(metas.map(|meta| meta.tag), expected);
    }

    #[test]
    fn other_numbers_of_the_same_size_are_refused() {
        let outcomes = [
            reopens::<[f32; 2], f64>(),
            reopens::<f64, [f32; 2]>(),
            reopens::<[f32; 2], [u32; 2]>(),
            reopens::<[f32; 38], [f64; 19]>(),
            reopens::<[[f32; 2]; 2], [f64; 2]>(),
            reopens::<[f16; 2], f32>(),
            reopens::<[f16; 2], [bf16; 2]>(),
            reopens::<f16, bf16>(),
            reopens::<u16, f16>(),
            reopens::<u8, i8>(),
            reopens::<usize, f64>(),
            reopens::<f32, [f32; 2]>(),
            opens::<i32>("f32[2,3]"),
            opens::<f16>("bf16[]"),
            opens::<f64>("complex64[2,3]"),
        ];
        assert_eq!(outcomes, [false; 15]);
    }

    #[test]
    fn the_same_numbers_bytes_and_other_types_open() {
        let outcomes = [
            reopens::<[f32; 38], [f32; 38]>(),
            reopens::<[[f32; 2]; 2], [f32; 4]>(),
            reopens::<f32, [f32; 1]>(),
            reopens::<usize, u64>(),
            reopens::<f64, [u8; 8]>(),
            reopens::<[u8; 20], [f32; 5]>(),
            reopens::<Point, [f32; 2]>(),
            reopens::<f64, Point>(),
            reopens::<[u32; 0], ()>(),
            opens::<f16>("f16[2,3]"),
            opens::<bf16>("bf16"),
            opens::<[f32; 2]>("complex64"),
            opens::<u8>("bool[4]"),
            opens::<u8>("float8_e4m3fn"),
            opens::<u64>("mine::f32"),
            opens::<u32>("mine::Pair<[f32; 1]>"),
            opens::<u32>(""),
        ];
        assert_eq!(outcomes, [true; 17]);
    }

    #[test]
    fn a_flush_keeps_the_tag_unless_the_bytes_were_reinterpreted() {
        let meta = Meta { element_size: 8, tag: "complex64[2,3]".into() };
        assert_eq!(meta.opened_as::<[f32; 2]>().as_ref(), Some(&meta));
        assert_eq!(meta.opened_as::<Point>(), Some(Meta::of::<Point>()));
    }
}
