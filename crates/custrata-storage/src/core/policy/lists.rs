//! Doubly linked lists threaded through one table, so that every operation takes constant time.

use super::Id;

const NONE: Id = Id::MAX;

#[derive(Clone, Copy, Debug)]
struct Neighbours {
    older: Id,
    newer: Id,
}

/// The ends of one list.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    oldest: Id,
    newest: Id,
}

impl Default for List {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE }
    }
}

impl List {
    #[inline]
    pub(super) fn oldest(&self) -> Option<Id> {
        (self.oldest != NONE).then_some(self.oldest)
    }

    pub(super) fn newest(&self) -> Option<Id> {
        (self.newest != NONE).then_some(self.newest)
    }
}

/// The links of any number of lists. An id is in at most one of them.
#[derive(Debug, Default)]
pub(super) struct Links(Vec<Neighbours>);

impl Links {
    #[inline]
    pub(super) fn push(&mut self, list: &mut List, id: Id) {
        let link = Neighbours { older: list.newest, newer: NONE };
        if self.0.len() <= id as usize {
            self.0.resize(id as usize + 1, link);
        }
        self.0[id as usize] = link;
        match list.newest {
            NONE => list.oldest = id,
            newest => self.0[newest as usize].newer = id,
        }
        list.newest = id;
    }

    /// Reads the id's link and its newer neighbour's. The result means nothing.
    #[inline]
    pub(super) fn preload(&self, id: Id) -> u64 {
        let newer = |id: Id| self.0.get(id as usize).map_or(NONE, |link| link.newer);
        newer(newer(id)).into()
    }

    /// From the oldest.
    pub(super) fn iter(&self, list: &List) -> impl Iterator<Item = Id> {
        let newer = |&id: &Id| Some(self.0[id as usize].newer).filter(|&newer| newer != NONE);
        std::iter::successors(list.oldest(), newer)
    }

    /// Makes the newest id the oldest.
    pub(super) fn rotate(&mut self, list: &mut List) {
        let id = list.newest;
        if id != list.oldest {
            self.remove(list, id);
            self.0[id as usize] = Neighbours { older: NONE, newer: list.oldest };
            self.0[list.oldest as usize].older = id;
            list.oldest = id;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, list: &mut List, id: Id) {
        let Neighbours { older, newer } = self.0[id as usize];
        match older {
            NONE => list.oldest = newer,
            older => self.0[older as usize].newer = newer,
        }
        match newer {
            NONE => list.newest = older,
            newer => self.0[newer as usize].older = older,
        }
    }
}
