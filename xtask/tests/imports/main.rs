//! Holds the structure of the driver, pool and storage crates: no import cycle between sibling
//! modules at any level, and imports only down the order of layers.
//!
//! A name counts as imported from the module that defines it, whatever re-exports it. A module and
//! its own descendants may use each other. Method calls name no path, and are not seen.

mod modules;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use crate::modules::{Import, imports};

/// For each module, the siblings that it imports from, each with one import as evidence.
type Graph<'a> = BTreeMap<String, BTreeMap<String, &'a str>>;

fn sibling_graph(imports: &[Import]) -> Graph<'_> {
    let mut graph = Graph::new();
    for Import { from, to, evidence } in imports {
        if let Some(level) = from.iter().zip(to).position(|(from, to)| from != to) {
            let [from, to] = [from, to].map(|path| path[..=level].join("::"));
            graph.entry(from).or_default().entry(to).or_insert(evidence);
        }
    }
    graph
}

/// The shortest way from `start` to `end`, with both, by breadth-first search.
fn shortest_path<'a>(graph: &'a Graph<'_>, start: &'a str, end: &str) -> Option<Vec<&'a str>> {
    let (mut queue, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::from([start]));
    while let Some(path) = queue.pop_front() {
        let last = path[path.len() - 1];
        if last == end {
            return Some(path);
        }
        let next = graph.get(last).into_iter().flat_map(BTreeMap::keys);
        queue.extend(
            next.filter(|next| seen.insert(next)).map(|next| [&path[..], &[next]].concat()),
        );
    }
    None
}

/// Describes the shortest cycle through each import that is on one.
fn cycles(imports: &[Import]) -> Vec<String> {
    let graph = sibling_graph(imports);
    let edges = graph.iter().flat_map(|(from, targets)| targets.keys().map(move |to| (from, to)));
    let mut cycles = BTreeSet::new();
    for mut cycle in edges.filter_map(|(from, to)| shortest_path(&graph, to, from)) {
        let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap();
        cycle.rotate_left(first);
        cycle.push(cycle[0]);
        cycles.insert((cycle.len(), cycle));
    }
    let describe = |(_, cycle): (_, Vec<&str>)| {
        let evidence = cycle.windows(2).map(|edge| format!("\n    {}", graph[edge[0]][edge[1]]));
        format!("cycle {}{}", cycle.join(" -> "), evidence.collect::<String>())
    };
    cycles.into_iter().map(describe).collect()
}

/// Describes each import from a higher layer. `layers` lists top-level modules, lowest first.
fn upward_imports(imports: &[Import], layers: &[&[&str]]) -> Vec<String> {
    let graph = sibling_graph(imports);
    let layer_of = |module: &str| layers.iter().position(|layer| layer.contains(&module));
    let mut found = Vec::new();
    for module in layers.concat() {
        let is_in_use =
            graph.contains_key(module) || graph.values().any(|it| it.contains_key(module));
        assert!(is_in_use, "`{module}` is listed in a layer, but is no module with imports");
        for (to, evidence) in graph.get(module).into_iter().flatten() {
            if layer_of(to) > layer_of(module) {
                found.push(format!(
                    "`{module}` imports from `{to}`, a higher layer\n    {evidence}"
                ));
            }
        }
    }
    found
}

fn check(name: &str, layers: &[&[&str]]) {
    let source = Path::new("../crates").join(name).join("src");
    let imports = imports(&source);
    assert!(!sibling_graph(&imports).is_empty(), "no import was found in {name}");
    let faults = [cycles(&imports), upward_imports(&imports, layers)].concat();
    assert!(faults.is_empty(), "in crates/{name}/src:\n{}", faults.join("\n"));
}

#[test]
fn the_driver_is_layered() {
    check(
        "custrata-driver",
        &[
            &["base"],
            &["core"],
            &["memory"],
            &["transfer", "kernel", "array"],
            &["graph", "completion"],
            &["interop"],
        ],
    );
}

#[test]
fn the_pool_has_no_cycle() {
    check("custrata-pool", &[]);
}

#[test]
fn the_storage_is_layered() {
    check("custrata-storage", &[&["core"], &["backing", "codec", "disk"], &["engine"], &["api"]]);
}

fn imports_of(files: &[(&str, &str)]) -> Vec<Import> {
    let source = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = source.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    imports(source.path())
}

/// A crate in which `outer::a` imports from `outer::b`, whose text is given.
fn planted(b: &str) -> Vec<Import> {
    imports_of(&[
        ("lib.rs", "mod outer; pub use outer::exports::*;"),
        (
            "outer/mod.rs",
            "mod a; mod b; pub mod exports { pub use super::a::{A as Renamed, Flags}; }",
        ),
        (
            "outer/a.rs",
            "pub struct A(super::b::B); bitflags! { pub struct Flags: u8 {} }
             #[macro_export] macro_rules! exported { () => {} }",
        ),
        ("outer/b.rs", &format!("pub struct B; {b}")),
    ])
}

#[test]
fn a_planted_cycle_is_found_however_it_is_written() {
    let expected = "cycle outer::a -> outer::b -> outer::a
    outer/a.rs uses `super::b::B`
    outer/b.rs uses `crate::Renamed`";
    assert_eq!(cycles(&planted("use crate::Renamed;")), [expected]);
    for b in [
        "use super::{a::{self}};",
        "use crate::Flags;",
        "use crate::*; fn f(_: Vec<Renamed>) {}",
        "use crate::outer as parent; fn f(_: parent::a::A) {}",
        "fn f() { super::a::A::new(); }",
        "fn f() { use super::a::A; }",
        "fn f() { assert!(matches!(x, crate::outer::a::A(_))); }",
        "impl B { crate::exported!(); }",
        "mod inner { impl super::super::a::A {} }",
    ] {
        assert_eq!(cycles(&planted(b)).len(), 1, "{b}");
    }
}

#[test]
fn tests_comments_and_other_crates_make_no_cycle() {
    for b in [
        "#[cfg(test)] mod tests { use crate::Renamed; }",
        "#[cfg(test)] mod in_a_missing_file;",
        "impl B { #[cfg(test)] fn f(_: crate::Renamed) {} }",
        "/// See [`crate::Renamed`].\nfn f(_: other::a::A) {}",
        "use super::*; fn f(a: u8) -> u8 { a }",
    ] {
        assert_eq!(cycles(&planted(b)), [""; 0], "{b}");
    }
}

#[test]
fn a_longer_cycle_and_an_upward_import_are_found() {
    let chain = "mod a { use crate::b::B; pub struct A; } mod b { use crate::c::C; pub struct B; }";
    let ring =
        imports_of(&[("lib.rs", &format!("{chain} mod c {{ pub struct C(crate::a::A); }}"))]);
    assert!(matches!(&cycles(&ring)[..], [only] if only.starts_with("cycle a -> b -> c -> a\n")));
    let line = imports_of(&[("lib.rs", &format!("{chain} mod c {{ pub struct C; }}"))]);
    assert_eq!(upward_imports(&line, &[&["c"], &["a", "b"]]), [""; 0]);
    assert_eq!(
        upward_imports(&line, &[&["a", "c"], &["b"]]),
        ["`a` imports from `b`, a higher layer\n    lib.rs uses `crate::b::B`"]
    );
}
