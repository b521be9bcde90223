//! Green contexts.

#[derive(Default)]
pub(crate) struct GreenContexts {}

impl crate::state::Subsystem for GreenContexts {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        Vec::new()
    }

    fn destroy_context(&mut self, _context: u64) {}
}
