//! The pattern that an object should hold. Each word depends on the object's salt and on its index.

use custrata::{Context, DeviceBuffer, Function, Result, Slice, SliceMut, Stream};

fn word(salt: u32, index: usize) -> u32 {
    let bits = salt.wrapping_add(index as u32).wrapping_mul(0x9e37_79b1);
    bits ^ (bits >> 15)
}

pub fn write(words: &mut [u32], salt: u32) {
    words.iter_mut().enumerate().for_each(|(index, it)| *it = word(salt, index));
}

pub fn wrong_words(words: &[u32], salt: u32) -> u64 {
    words.iter().enumerate().map(|(index, &it)| u64::from(it != word(salt, index))).sum()
}

/// Kernels that write and check the pattern on the GPU.
pub struct Kernels {
    write: Function,
    check: Function,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        // SAFETY: it is PTX, which the driver checks.
        let module = unsafe { context.load_module(include_str!("pattern.ptx")) }?;
        Ok(Self {
            write: module.function("write_pattern")?,
            check: module.function("check_pattern")?,
        })
    }

    pub fn write(&self, stream: &Stream, words: SliceMut<u32>, salt: u32) -> Result<()> {
        let len = words.len();
        // SAFETY: the kernel writes `len` words.
        unsafe { stream.launch(&self.write, len, (words, len, salt)) }
    }

    /// Adds the number of wrong words to `wrong`, which has one element.
    pub fn check(
        &self,
        stream: &Stream,
        words: Slice<u32>,
        salt: u32,
        wrong: &mut DeviceBuffer<u64>,
    ) -> Result<()> {
        let len = words.len();
        // SAFETY: the kernel reads `len` words, and writes only the count.
        unsafe { stream.launch(&self.check, len, (words, len, salt, wrong.slice_mut(..1)?)) }
    }
}
