//! The kernel of `visit.cu`: its pattern, and safe ways to launch it.

use custrata::{
    Arg, Context, DeviceBuffer, Function, LaunchConfig, Result, Slice, SliceMut, Stream,
};

const BLOCK: usize = 256;
const MOST_BLOCKS: usize = 4096;

/// What a part should hold: the pattern of `salt`, with each byte increased by `writes`.
#[derive(Clone, Copy)]
pub struct Expected {
    pub salt: u32,
    pub writes: u8,
}

fn pattern(salt: u32, word: usize) -> [u8; 4] {
    let bits = salt.wrapping_add(word as u32).wrapping_mul(0x9e37_79b1);
    (bits ^ (bits >> 15)).to_le_bytes()
}

pub fn fill(salt: u32, bytes: &mut [u8]) {
    let (words, rest) = bytes.as_chunks_mut();
    rest.copy_from_slice(&pattern(salt, words.len())[..rest.len()]);
    words.iter_mut().enumerate().for_each(|(index, word)| *word = pattern(salt, index));
}

pub fn load(context: &Context) -> Result<Function> {
    // SAFETY: it is PTX, which the driver checks.
    unsafe { context.load_module(include_str!("visit.ptx")) }?.function("visit")
}

/// One thread's stream, and the wrong bytes that its kernels have met.
pub struct Visitor {
    pub stream: Stream,
    kernel: Function,
    mismatches: DeviceBuffer<u64>,
}

impl Visitor {
    /// `kernel` is from [`load`].
    pub fn new(stream: Stream, kernel: &Function) -> Result<Self> {
        Ok(Self { mismatches: stream.zeros(1)?, kernel: kernel.clone(), stream })
    }

    pub fn check(&mut self, part: Slice<u8>, expected: Expected) -> Result<()> {
        // SAFETY: it is a whole buffer, and is not written.
        unsafe { self.launch(part.len(), part, expected, false) }
    }

    pub fn check_and_increase(&mut self, part: SliceMut<u8>, expected: Expected) -> Result<()> {
        // SAFETY: it is a whole buffer, borrowed uniquely.
        unsafe { self.launch(part.len(), part, expected, true) }
    }

    /// # Safety
    /// `part` has `len` bytes, starts on a word, and may be written if `increase` is set.
    unsafe fn launch<'a, M>(
        &'a mut self,
        len: usize,
        part: impl Arg<'a, M>,
        Expected { salt, writes }: Expected,
        increase: bool,
    ) -> Result<()> {
        let blocks = len.div_ceil(4 * BLOCK).min(MOST_BLOCKS);
        let config = LaunchConfig::new(blocks as u32, BLOCK as u32);
        let arguments =
            (part, len, salt, u32::from(writes), u32::from(increase), &mut self.mismatches);
        // SAFETY: by the caller's promise; beside the part it touches only the count.
        unsafe { self.stream.launch(&self.kernel, config, arguments) }
    }

    pub fn mismatches(&self) -> Result<u64> {
        Ok(self.stream.download(&self.mismatches)?[0])
    }
}

#[cfg(test)]
mod tests {
    use custrata::sim::DriverChoice;
    use custrata::{Device, View, ViewMut};

    use super::*;

    fn counts_each_wrong_byte(driver: &str) -> Result<()> {
        let backend = driver.parse::<DriverChoice>().unwrap().open()?;
        let context = Device::new(backend.driver(), 0)?.primary_context()?;
        let mut visitor = Visitor::new(context.new_stream()?, &load(&context)?)?;
        let mut bytes = [0; 4099];
        fill(7, &mut bytes);
        [0, 1, 2000, 4098].into_iter().for_each(|place| bytes[place] ^= 0x80);
        let mut part = visitor.stream.upload(&bytes)?;
        visitor.check_and_increase(part.as_slice_mut(), Expected { salt: 7, writes: 0 })?;
        visitor.check(part.as_slice(), Expected { salt: 7, writes: 1 })?;
        assert_eq!(visitor.mismatches()?, 8);
        // As if the write had been lost.
        visitor.check(part.as_slice(), Expected { salt: 7, writes: 2 })?;
        assert_eq!(visitor.mismatches()?, 8 + 4099);
        Ok(())
    }

    #[test]
    fn each_wrong_byte_is_counted_simulated() -> Result<()> {
        counts_each_wrong_byte("sim")
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn each_wrong_byte_is_counted_real() -> Result<()> {
        counts_each_wrong_byte("cuda")
    }
}
