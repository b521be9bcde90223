//! The model on the CPU. Its numbers are integers, so the GPU's must be the same.

/// The length of a page, which is 16 KiB.
pub const WORDS: usize = 4096;

/// A page of a prompt. No two seeds give the same one.
pub fn prompt_page(seed: u32) -> Vec<u32> {
    (0..WORDS as u32).map(|i| (seed ^ i.reverse_bits()).wrapping_mul(0x9e37_79b1)).collect()
}

/// The state that `kernel.cu` computes from the pages so far.
#[derive(Clone)]
pub struct State(Vec<u32>);

impl State {
    pub fn new() -> Self {
        Self(vec![0; WORDS])
    }

    pub fn append(&mut self, page: &[u32]) {
        for (state, &word) in self.0.iter_mut().zip(page) {
            *state = state.wrapping_mul(31).wrapping_add(word);
        }
    }

    pub fn next_page(&self, token: u32) -> Vec<u32> {
        self.0.iter().map(|state| state ^ token).collect()
    }
}
