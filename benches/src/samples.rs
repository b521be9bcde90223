//! Real data, from the folder that `samples.py` writes and `CUSTRATA_TEST_DATA` names.

use std::{env, fs};

use custrata::storage::ElementType;
use custrata::{MIB, Result};

use crate::bench::Bench;

/// Values of one type, which the benchmarks repeat.
#[derive(Clone)]
pub struct Sample {
    pub element_type: ElementType,
    words: Vec<u32>,
}

impl Sample {
    /// Bytes that do not pack, though their type says that they might.
    pub fn noise(element_type: ElementType) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        Self { element_type, words: (0..MIB / 4).map(|_| random.u32(..)).collect() }
    }

    pub fn fill(&self, target: &mut [u32]) {
        for run in target.chunks_mut(self.words.len()) {
            run.copy_from_slice(&self.words[..run.len()]);
        }
    }
}

/// Samples in the proportions of their data set.
pub struct Samples {
    pub name: &'static str,
    pub samples: Vec<Sample>,
}

pub fn weights(bench: &Bench) -> Result<Option<Samples>> {
    load(bench, "SmolLM2's `bf16` weights", &[("bf16", ElementType::Bf16)])
}

pub fn columns(bench: &Bench) -> Result<Option<Samples>> {
    load(
        bench,
        "TPC-H lineitem's numeric columns",
        &[("i32", ElementType::I32), ("i64", ElementType::I64)],
    )
}

/// The files with these extensions. Without them, a GPU's rows are left out, and the simulator,
/// which gives no figures, runs on made-up values.
fn load(
    bench: &Bench,
    name: &'static str,
    types: &[(&str, ElementType)],
) -> Result<Option<Samples>> {
    let mut samples = Vec::new();
    if let Some(folder) = env::var_os("CUSTRATA_TEST_DATA") {
        let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            let has = |extension| path.extension().is_some_and(|own| own == extension);
            if let Some(&(_, element_type)) = types.iter().find(|(extension, _)| has(*extension)) {
                let words = fs::read(&path)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&word| u32::from_le_bytes(word))
                    .collect();
                samples.push(Sample { element_type, words });
            }
        }
    } else if bench.sim.is_some() {
        let mut sample = Sample::noise(types[0].1);
        sample.words.iter_mut().for_each(|word| *word %= 256);
        samples.push(sample);
    }
    // A file that is n times as long as the shortest is listed n times.
    let Some(shortest) = samples.iter().map(|sample| sample.words.len().max(1)).min() else {
        println!("note: {name} are left out; benches/samples.py says how to get them");
        return Ok(None);
    };
    let share = |sample: Sample| vec![sample.clone(); sample.words.len() / shortest];
    Ok(Some(Samples { name, samples: samples.into_iter().flat_map(share).collect() }))
}
