//! Mutation testing: each wait and each checksum check is removed in turn, and a test must fail.
//!
//! All removals are compiled into a single copy of the tree. Each applies only while a file with
//! its number exists, its *switch*, so trying a removal needs no new build.

mod table;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use self::table::{Entry, Table};
use crate::folder::tree_files;
use crate::{Result, artifacts, cargo, root};

/// The crates that the table covers, and whose tests run.
const CRATES: [&str; 5] =
    ["custrata-driver", "custrata-pool", "custrata-storage", "custrata", "custrata-capi"];
/// A test program that takes longer has hung, which counts as a failure.
const TIMEOUT_SECONDS: &str = "180";

/// Tries the removals whose file, text or test contains one of `filters`, or all.
pub fn check(filters: &[&str]) -> Result<()> {
    let table = Table::read()?;
    let folder = root().canonicalize()?.join("target/mutants");
    let switches = folder.join("switches");
    _ = fs::remove_dir_all(&switches);
    fs::create_dir_all(&switches)?;
    write_copy(&table, &folder.join("tree"), &switches)?;

    let is_wanted = |entry: &Entry| {
        let text = format!("{entry} {}", entry.note);
        filters.is_empty() || filters.iter().any(|filter| text.contains(filter))
    };
    let (mut tried, mut survivors, mut built) = (0, 0, [None, None]);
    for (number, entry) in table.removals().filter(|(_, entry)| is_wanted(entry)) {
        let model = entry.note.strip_prefix("loom ");
        let programs = match &mut built[usize::from(model.is_some())] {
            Some(programs) => programs,
            unbuilt => unbuilt.insert(build(&folder, model.is_some())?),
        };
        let test = model.unwrap_or(&entry.note);
        let verdict = failing_test(test, programs, &switches.join(number.to_string()))?;
        tried += 1;
        survivors += usize::from(verdict.is_none());
        match verdict {
            Some(found) if found == test => println!("caught    {entry}"),
            Some(found) => println!("caught    {entry}\n    by {found}"),
            None => println!("SURVIVED  {entry}\n    {test} passes"),
        }
    }
    match (tried, survivors) {
        (0, _) => Err("no removal matches".into()),
        (_, 0) => {
            println!("all {tried} removals fail a test");
            Ok(())
        }
        _ => Err(format!("{survivors} of {tried} removals fail no test").into()),
    }
}

/// Writes the mutated copy. Unchanged files are left alone, so that the next build is incremental.
fn write_copy(table: &Table, tree: &Path, switches: &Path) -> Result<()> {
    let mut contents = BTreeMap::new();
    for file in tree_files(root(), Path::new(""))? {
        let mutated = table.mutate(&file, switches).map(String::into_bytes);
        let bytes = mutated.map_or_else(|| fs::read(root().join(&file)), Ok)?;
        contents.insert(file, bytes);
    }
    fs::create_dir_all(tree)?;
    for file in tree_files(tree, Path::new(""))?.iter().filter(|it| !contents.contains_key(*it)) {
        fs::remove_file(tree.join(file))?;
    }
    for (file, bytes) in contents {
        let target = tree.join(file);
        if fs::read(&target).ok().as_ref() != Some(&bytes) {
            fs::create_dir_all(target.parent().unwrap_or(tree))?;
            fs::write(target, bytes)?;
        }
    }
    Ok(())
}

struct Program {
    path: PathBuf,
    package: PathBuf,
}

/// Builds the tests, or the loom tests.
fn build(folder: &Path, is_loom: bool) -> Result<Vec<Program>> {
    let mut build = cargo();
    build.current_dir(folder.join("tree")).env("CARGO_TARGET_DIR", folder.join("build"));
    build.args(["test", "--no-run"]);
    if is_loom {
        build.env("RUSTFLAGS", "--allow=warnings --cfg custrata_loom");
        build.args(["--package=custrata-loom-tests", "--profile=loom"]);
    } else {
        build.env("RUSTFLAGS", "--allow=warnings").arg("--all-features");
        build.args(CRATES.map(|name| format!("--package={name}")));
    }
    let built = artifacts(&mut build)
        .map_err(|_| "the copy does not compile; each removal must be one expression")?;
    let program = |artifact: &Value| {
        let package = Path::new(artifact["manifest_path"].as_str()?).parent()?.to_owned();
        let path = artifact["executable"].as_str()?.into();
        (artifact["profile"]["test"] == true).then_some(Program { path, package })
    };
    Ok(built.iter().filter_map(program).collect())
}

/// A test that fails with the switch on and passes with it off: `test`, or any for `?`.
fn failing_test(test: &str, programs: &[Program], switch: &Path) -> Result<Option<String>> {
    let filter = if test == "?" { ["--skip", "compile_fail"] } else { [test, "--exact"] };
    for program in programs {
        fs::write(switch, "")?;
        let failure = program.first_failure(&filter);
        fs::remove_file(switch)?;
        let Some(test) = failure? else { continue };
        return match program.first_failure(&[&test, "--exact"])? {
            None => Ok(Some(test)),
            Some(_) => Err(format!("{test} fails with nothing removed").into()),
        };
    }
    Ok(None)
}

impl Program {
    fn first_failure(&self, filter: &[&str]) -> Result<Option<String>> {
        let scratch = tempfile::tempdir()?;
        let mut tests = Command::new("timeout");
        // One at a time, so that a crash or a hang has a name.
        tests.arg(TIMEOUT_SECONDS).arg(&self.path).args(filter).arg("--test-threads=1");
        tests.current_dir(&self.package).env("TMPDIR", scratch.path());
        let mut tests = tests.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let lines = BufReader::new(tests.stdout.take().ok_or("no output")?).lines();
        let failure = lines.map_while(std::io::Result::ok).find_map(|line| {
            let (test, outcome) = line.strip_prefix("test ")?.split_once(" ... ")?;
            let test = test.trim_end_matches(" - should panic");
            ["FAILED", ""].contains(&outcome).then(|| test.to_owned())
        });
        // The pipe is closed now, so the test program ends when it next prints.
        match (tests.wait()?, failure) {
            (status, None) if !status.success() => Err(format!("{:?}: {status}", self.path).into()),
            (_, failure) => Ok(failure),
        }
    }
}
