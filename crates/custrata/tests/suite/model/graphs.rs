//! Steps that capture, update, replay and drop graphs.

use std::sync::RwLockWriteGuard;

use custrata::{Graph, Result, Stream, ViewMut};

use super::cell::{Cell, Values};
use super::effect::Effect;
use super::program::Program;

pub struct RecordedGraph {
    // Dropped first, so that a cell whose values are no longer shared is in no graph.
    graph: Graph,
    /// The source and the target. Other cells may have taken these places since.
    places: [usize; 2],
    values: [Values; 2],
    effects: Vec<Effect>,
}

impl<'a> Program<'a> {
    /// Even the source is locked uniquely, as a replay is refused while the host has a view of it.
    fn lock_both(&self, [source, target]: [usize; 2]) -> [RwLockWriteGuard<'a, Cell>; 2] {
        let mut cells = [source.min(target), source.max(target)]
            .map(|place| self.world.cells[place].write().unwrap());
        cells.rotate_left(usize::from(source > target));
        cells
    }

    pub fn use_a_graph(&mut self) -> Result<()> {
        let graphs = &self.world.graphs;
        let Some(slot) = self.random.choice(graphs) else { return self.submit() };
        let mut slot = slot.lock().unwrap();
        match (self.random.u8(..8), slot.take()) {
            (0, Some(_)) => {}
            (1, old) | (_, old @ None) => *slot = Some(self.record(old)?),
            (_, Some(recorded)) => {
                let (_cells, [source, target]) =
                    (self.lock_both(recorded.places), &recorded.values);
                self.stream().replay(&recorded.graph)?;
                recorded.effects.iter().for_each(|effect| effect.apply(source, target));
                *slot = Some(recorded);
            }
        }
        Ok(())
    }

    /// Updates `old`, if there is one. The budget has room for the graphs and one more pair.
    fn record(&mut self, old: Option<RecordedGraph>) -> Result<RecordedGraph> {
        let (world, stream) = (self.world, self.stream());
        let places = self.two_places();
        let [source, mut target] = self.lock_both(places);
        let values = [source.values.clone(), target.values.clone()];
        let effect = |_| Effect::new(&mut self.random, source.len(), target.len());
        let effects = Vec::from_iter((0..3).map(effect));
        let random = &mut self.random;
        let shares_temporaries = random.bool();
        let graph = source.lend_with(&mut target, world, &stream, |from, mut to| {
            let work = |main: &Stream| {
                let branches = [main.clone(), main.fork()?];
                effects.iter().try_for_each(|effect| {
                    let streams = [(); 2].map(|()| &branches[random.usize(..2)]);
                    effect.submit(&world.kernels, streams, from, to.as_slice_mut())
                })
            };
            match old {
                Some(mut old) => old.graph.update(work).map(|()| old.graph),
                None if shares_temporaries => world.temporaries.capture(work),
                None => stream.capture(work),
            }
        })?;
        Ok(RecordedGraph { graph, places, values, effects })
    }
}
