//! The kernels of `visit.cu`: their pattern, and safe ways to launch them.

use custrata::{
    Arg, ArgList, Context, DeviceBuffer, Function, LaunchConfig, Module, Result, Stream, Table,
    View, ViewMut,
};

const BLOCK: usize = 256;
const MAX_BLOCKS: usize = 4096;

/// What a part should hold: its first bytes, each increased by `writes`.
#[derive(Clone, Copy)]
pub struct Expected {
    pub salt: u32,
    pub writes: u8,
    /// The first bytes' [`checksum`], unless they are the pattern of `salt`.
    pub checksum: Option<u64>,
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

pub fn checksum(salt: u32, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let values = words.iter().map(|&word| u32::from_le_bytes(word));
    let weigh = |(place, value): (usize, u32)| {
        (u64::from(value) + 1) * u64::from(u32::from_le_bytes(pattern(salt, place)) | 1)
    };
    values
        .chain(rest.iter().map(|&byte| byte.into()))
        .enumerate()
        .map(weigh)
        .fold(0, u64::wrapping_add)
}

/// A part's length and its [`Expected`], as the kernels take it.
type Packed = [u64; 2];

pub fn load(context: &Context) -> Result<Module> {
    // SAFETY: it is PTX, which the driver checks.
    unsafe { context.load_module(include_str!("visit.ptx")) }
}

/// One thread's stream, and the errors that its kernels have found.
pub struct Visitor {
    pub stream: Stream,
    visit: Function,
    visit_set: Function,
    /// The wrong bytes in patterns, and the sum of the other parts' checksums.
    totals: DeviceBuffer<u64>,
    expected_checksum: u64,
}

impl Visitor {
    /// `module` is from [`load`].
    pub fn new(stream: Stream, module: &Module) -> Result<Self> {
        let (visit, visit_set) = (module.function("visit")?, module.function("visit_set")?);
        Ok(Self { totals: stream.zeros(2)?, expected_checksum: 0, visit, visit_set, stream })
    }

    fn expect(
        &mut self,
        parts: &[impl View],
        expected: impl IntoIterator<Item = Expected>,
    ) -> Vec<Packed> {
        let pack = |(len, Expected { salt, writes, checksum })| {
            self.expected_checksum = self.expected_checksum.wrapping_add(checksum.unwrap_or(0));
            [len, u64::from(checksum.is_none()) << 48 | u64::from(writes) << 32 | u64::from(salt)]
        };
        parts.iter().map(|part| part.as_slice().len() as u64).zip(expected).map(pack).collect()
    }

    /// Counts the wrong bytes of `parts`, which must be whole buffers.
    pub fn check(
        &mut self,
        parts: &[impl View<Element = u8>],
        expected: impl IntoIterator<Item = Expected>,
    ) -> Result<()> {
        let expected = self.expect(parts, expected);
        // SAFETY: whole buffers start on a word, and these are not written.
        unsafe { self.launch(&expected, parts, false) }
    }

    /// As [`Self::check`], and then adds 1 to every byte.
    pub fn check_and_increase(
        &mut self,
        parts: &mut [impl ViewMut<Element = u8>],
        expected: impl IntoIterator<Item = Expected>,
    ) -> Result<()> {
        let expected = self.expect(parts, expected);
        // SAFETY: whole buffers start on a word, and these are borrowed uniquely.
        unsafe { self.launch(&expected, parts, true) }
    }

    /// # Safety
    /// Each part has the length that is expected of it, starts on a word, and may be written if
    /// `increase` is set.
    unsafe fn launch<'a, M>(
        &'a mut self,
        expected: &[Packed],
        parts: impl Arg<'a, M>,
        increase: bool,
    ) -> Result<()> {
        let longest = expected.iter().map(|&[len, _]| len as usize).max().unwrap_or(0);
        let rows = expected.len().clamp(1, MAX_BLOCKS);
        let blocks = longest.div_ceil(4 * BLOCK).min(MAX_BLOCKS / rows);
        let config = LaunchConfig::new((blocks as u32, rows as u32), BLOCK as u32);
        let (stream, rest) = (&self.stream, (u32::from(increase), &mut self.totals));
        if let &[only] = expected {
            // SAFETY: by the caller's promise; beside the part it touches only the totals.
            return unsafe { stream.launch(&self.visit, config, (parts, only, rest)) };
        }
        let (mut table, mut values) = (ArgList::new(), ArgList::new());
        expected.iter().for_each(|&one| _ = values.push(one));
        let arguments = (&*table.push(Table(parts)), Table(&values), expected.len(), rest);
        // SAFETY: by the caller's promise; beside the parts it touches only the totals.
        unsafe { stream.launch(&self.visit_set, config, arguments) }
    }

    /// A wrong checksum counts as one wrong byte, which is the least that it means.
    pub fn mismatches(&self) -> Result<u64> {
        let totals = self.stream.download(&self.totals)?;
        Ok(totals[0] + u64::from(totals[1] != self.expected_checksum))
    }
}

#[cfg(test)]
mod tests {
    use custrata::Device;
    use custrata::sim::DriverChoice;

    use super::*;

    fn counts_each_wrong_byte(driver: &str) -> Result<()> {
        let backend = driver.parse::<DriverChoice>().unwrap().open()?;
        let context = Device::new(backend.driver(), 0)?.primary_context()?;
        let mut visitor = Visitor::new(context.new_stream()?, &load(&context)?)?;
        let mut bytes = [0; 4099];
        fill(7, &mut bytes);
        [0, 1, 2000, 4098].into_iter().for_each(|place| bytes[place] ^= 0x80);
        let mut parts = [visitor.stream.upload(&bytes)?, visitor.stream.upload(&bytes[..2001])?];
        let after = |writes| Expected { salt: 7, writes, checksum: None };
        visitor.check_and_increase(&mut parts[..1], [after(0)])?;
        visitor.check(&parts[..1], [after(1)])?;
        assert_eq!(visitor.mismatches()?, 8);
        // As if the write had been lost.
        visitor.check(&parts[..1], [after(2)])?;
        assert_eq!(visitor.mismatches()?, 8 + 4099);
        visitor.check_and_increase(&mut parts, [after(1), after(0)])?;
        visitor.check(&parts, [after(2), after(2)])?;
        assert_eq!(visitor.mismatches()?, 8 + 4099 + (4 + 3) + (4 + 2001));

        let after = |writes| Expected { salt: 7, writes, checksum: Some(checksum(7, &bytes)) };
        for (changed, writes, wrong) in
            [(None, 1, 0), (None, 0, 1), (Some(5), 1, 1), (Some(4098), 1, 1)]
        {
            let mut visitor = Visitor::new(context.new_stream()?, &load(&context)?)?;
            let mut bytes = bytes;
            changed.into_iter().for_each(|place: usize| bytes[place] ^= 0x80);
            let mut parts = [visitor.stream.upload(&bytes)?];
            visitor.check_and_increase(&mut parts, [after(0)])?;
            visitor.check(&parts, [after(writes)])?;
            assert_eq!(visitor.mismatches()?, wrong);
        }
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
