//! What the tag of a persistent object says of its elements, and which types may open it.
//!
//! Tags are text, as format 1 has them: `f32`, `f32[2,3]`, `[[f32; 2]; 3]`, `half::bfloat::bf16`.

use std::any::{TypeId, type_name};

use super::Meta;
use crate::ElementType;

macro_rules! primitives {
    ($($type:ident: $number:ident),* $(,)?) => {
        [$((stringify!($type), TypeId::of::<$type>(), ElementType::$number)),*]
    };
}

static PRIMITIVES: [(&str, TypeId, ElementType); 14] = primitives! {
    u8: U8, u16: U16, u32: U32, u64: U64, u128: U128, usize: U64,
    i8: I8, i16: I16, i32: I32, i64: I64, i128: I128, isize: I64,
    f32: F32, f64: F64,
};

impl Meta {
    /// Describes elements of type `T`.
    pub(crate) fn of<T: 'static>() -> Self {
        let primitive = PRIMITIVES.iter().find(|(_, id, _)| *id == TypeId::of::<T>());
        let tag = primitive.map_or(type_name::<T>(), |(tag, ..)| tag);
        Self { element_size: size_of::<T>() as u32, tag: tag.into() }
    }

    /// The number that each element is, or is an array of.
    pub fn element_type(&self) -> Option<ElementType> {
        let path = self.tag.trim_start_matches('[').split(['[', ';']).next()?;
        let number = match path.rsplit("::").next()? {
            "f16" => ElementType::F16,
            "bf16" => ElementType::Bf16,
            name => match PRIMITIVES.iter().find(|(tag, ..)| *tag == name) {
                Some(&(.., number)) => number,
                None => ElementType::from_name(name)?,
            },
        };
        let size = self.element_size as usize;
        // A user's own type may have a number's name and another size.
        let each = number.size();
        (size == each || (self.is_array() && size.is_multiple_of(each))).then_some(number)
    }

    fn is_array(&self) -> bool {
        self.tag.starts_with('[')
    }

    /// What a flush writes once these elements are opened as `T`, or `None` if they may not be.
    pub(crate) fn opened_as<T: 'static>(&self) -> Option<Self> {
        use ElementType::{I8, U8};
        // Arrays of bytes can hold anything, and Rust has no type for the other numbers of one byte.
        let compared = |meta: &Self, number: Option<ElementType>| match number?.real() {
            U8 if meta.is_array() => None,
            number if number.size() == 1 && !matches!(number, U8 | I8) => None,
            number => Some(number),
        };
        let own = Self::of::<T>();
        let wanted = ElementType::of::<T>().or_else(|| own.element_type());
        match (compared(self, self.element_type()), compared(&own, wanted)) {
            _ if self.element_size != own.element_size => None,
            // It keeps the shape that another language gave it.
            (Some(found), Some(wanted)) => (found == wanted).then(|| self.clone()),
            _ => Some(own),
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
