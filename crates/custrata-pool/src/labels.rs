//! Labels as small numbers, which cost a block nothing to carry.

use std::collections::HashMap;
use std::sync::Arc;

/// Every label that a pool has been given. Number 0 is the empty label.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    names: Vec<Arc<str>>,
    ids: HashMap<Arc<str>, u32>,
}

impl Labels {
    pub(crate) fn id(&mut self, name: &str) -> u32 {
        if name.is_empty() {
            return 0;
        }
        self.ids.get(name).copied().unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            self.names.push(name.clone());
            self.ids.insert(name, self.names.len() as u32);
            self.names.len() as u32
        })
    }

    pub(crate) fn name(&self, id: u32) -> &str {
        id.checked_sub(1).map_or("", |index| &self.names[index as usize])
    }
}
