//! Every failure path: a program that uses all features, with each of its driver calls and file
//! operations failed in turn.

/// `?`, unless the run is one that tries again after an error. Then the second try has to work.
macro_rules! ok {
    ($attempt:expr) => {
        loop {
            match $attempt {
                Ok(value) => break value,
                Err(error) => crate::failures::injector::forgive(error.into())?,
            }
        }
    };
}

mod injector;
mod program;
mod releases;
mod sweep;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use custrata::Result;
use custrata::sys::Function;
use custrata_testkit::{Gpu, on_both_drivers};

use self::program::{Fixture, PARTS};

on_both_drivers!(isolated the_program_gives_the_right_results);
fn the_program_gives_the_right_results(gpu: &Gpu) -> Result<()> {
    let fixture = Fixture::new(gpu, Default::default());
    PARTS.iter().try_for_each(|part| (part.run)(&fixture))
}

fn add_sources(folder: &Path, text: &mut String) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            add_sources(&path, text);
        } else {
            *text += &fs::read_to_string(path).unwrap();
        }
    }
}

#[test]
fn the_program_reaches_every_driver_function_that_the_library_calls() {
    let (crates, mut source) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), String::new());
    for name in ["", "-driver", "-info", "-pool", "-storage"] {
        add_sources(&crates.join(format!("custrata{name}/src")), &mut source);
    }
    let names = Function::ALL.iter().map(|function| function.name());
    let called = BTreeSet::from_iter(names.filter(|name| source.contains(&format!(".{name}("))));
    let reached = PARTS.iter().flat_map(|part| part.reaches.split_whitespace());
    assert_eq!(called, reached.filter(|name| name.starts_with("cu")).collect());
}
