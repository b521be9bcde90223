//! Arrays, textures and surfaces.

#[derive(Default)]
pub(crate) struct Arrays {}

impl crate::state::Subsystem for Arrays {
    fn resources(&self) -> Vec<(Option<u64>, String)> {
        Vec::new()
    }

    fn destroy_context(&mut self, _context: u64) {}
}
