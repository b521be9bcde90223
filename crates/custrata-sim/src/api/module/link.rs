//! The linker.

#[derive(Default)]
pub(crate) struct Links {}

impl crate::state::Subsystem for Links {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        Vec::new()
    }

    fn destroy_context(&mut self, _context: u64) {}
}
