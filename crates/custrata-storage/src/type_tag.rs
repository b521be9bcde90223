//! What a persistent object's file says of its elements, and which types may open it.

use std::any::{TypeId, type_name};

use crate::ElementType;

/// The type of a persistent object's elements, as its file records it.
///
/// [`Stored::persist`](crate::Stored::persist) and [`Storage::open`](crate::Storage::open) take the
/// tag from the Rust type. A program that knows its types only at run time, such as a binding for
/// another language, stores bytes and passes the tag itself:
///
/// ```
/// use custrata_storage::{Storage, TypeTag};
///
/// # let driver = custrata_sim::Simulator::new().driver();
/// # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
/// # let (device, pinned) = (custrata_pool::DevicePool::new(&context)?, custrata_pool::PinnedPool::new(&context)?);
/// # let folder = tempfile::tempdir()?;
/// let storage = Storage::builder(&device, &pinned).cache_dir(folder.path()).build()?;
/// let tag = TypeTag { element_size: 4, name: "f32[2,3]".into() };
/// storage.persist_all_bytes([("grid", &storage.zeros(24)?, tag.clone())])?;
///
/// let (bytes, found) = storage.open_bytes("grid")?.unwrap();
/// assert_eq!((bytes.len(), found), (24, tag));
/// assert_eq!(storage.open::<f32>("grid")?.unwrap().len(), 6);
/// # Ok::<(), custrata_driver::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TypeTag {
    /// The size of one element in bytes.
    pub element_size: u32,
    /// The type's name, in at most 64 KiB. Numbers and arrays of them are written as in Rust
    /// (`f32`, `bf16`, `[f32; 2]`) or else as in NumPy (`bool`, `complex64`), and a shape may
    /// follow (`f32[2,3]`). Any other text is kept, and names a type that the storage does not
    /// know.
    pub name: String,
}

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

impl TypeTag {
    /// Describes elements of type `T`.
    pub(crate) fn of<T: 'static>() -> Self {
        let primitive = PRIMITIVES.iter().find(|(_, id, _)| *id == TypeId::of::<T>());
        let name = primitive.map_or(type_name::<T>(), |(name, ..)| name);
        Self { element_size: size_of::<T>() as u32, name: name.into() }
    }

    /// The number that each element is, or is an array of.
    pub(crate) fn element_type(&self) -> Option<ElementType> {
        let path = self.name.trim_start_matches('[').split(['[', ';']).next()?;
        let number = match path.rsplit("::").next()? {
            "f16" => ElementType::F16,
            "bf16" => ElementType::Bf16,
            name => match PRIMITIVES.iter().find(|(known, ..)| *known == name) {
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
        self.name.starts_with('[')
    }

    /// The tag that a flush writes once the object is opened as `T`, or `None` if `T` is refused.
    pub(crate) fn opened_as<T: 'static>(&self) -> Option<Self> {
        use ElementType::{I8, U8};
        // Arrays of bytes can hold anything, and Rust has no type for the other numbers of one
        // byte.
        let compared = |tag: &Self, number: Option<ElementType>| match number?.real() {
            U8 if tag.is_array() => None,
            number if number.size() == 1 && !matches!(number, U8 | I8) => None,
            number => Some(number),
        };
        let own = Self::of::<T>();
        let wanted = ElementType::of::<T>().or_else(|| own.element_type());
        match (compared(self, self.element_type()), compared(&own, wanted)) {
            _ if self.element_size != own.element_size => None,
            // The file's own tag may have a shape, which a flush must keep.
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

    fn opens<T: 'static>(name: &str) -> bool {
        TypeTag { element_size: size_of::<T>() as u32, name: name.into() }
            .opened_as::<T>()
            .is_some()
    }

    fn reopens<Stored: 'static, T: 'static>() -> bool {
        TypeTag::of::<Stored>().opened_as::<T>().is_some()
    }

    #[test]
    fn tags_are_those_of_format_1() {
        let tags = [
            TypeTag::of::<u8>(),
            TypeTag::of::<isize>(),
            TypeTag::of::<[f32; 2]>(),
            TypeTag::of::<f16>(),
            TypeTag::of::<bf16>(),
        ];
        let expected = ["u8", "isize", "[f32; 2]", "half::binary16::f16", "half::bfloat::bf16"];
        assert_eq!(tags.map(|tag| tag.name), expected);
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
        let tag = TypeTag { element_size: 8, name: "complex64[2,3]".into() };
        assert_eq!(tag.opened_as::<[f32; 2]>().as_ref(), Some(&tag));
        assert_eq!(tag.opened_as::<Point>(), Some(TypeTag::of::<Point>()));
    }
}
