//! C and C++ programs, built against an installed prefix and run on the simulator.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

const HEADER: &str = include_str!("../include/custrata.h");
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// The standard output of a command that has to succeed without a warning or a violation.
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && errors.is_empty(), "{}\n{out}{errors}", output.status);
    out.into_owned()
}

/// Laid out as by `cargo xtask capi`, with one of the two libraries.
struct Prefix(TempDir);

impl Prefix {
    fn with(library: &str) -> Self {
        let prefix = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(prefix.path("lib/pkgconfig")).unwrap();
        let facts = include_str!("../custrata.pc.in").replace("@VERSION@", VERSION);
        fs::write(prefix.path("lib/pkgconfig/custrata.pc"), facts).unwrap();
        symlink(source("include"), prefix.path("include")).unwrap();
        symlink(built(library), prefix.path("lib").join(library)).unwrap();
        prefix
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn pkg_config(&self, flags: &[&str]) -> String {
        let mut command = Command::new("pkg-config");
        output_of(
            command.env("PKG_CONFIG_PATH", self.path("lib/pkgconfig")).args(flags).arg("custrata"),
        )
    }

    /// Gives the command that runs the program.
    fn compile(&self, compiler: &str, sources: &[PathBuf], flags: &[&str]) -> Command {
        let (standard, linking) =
            if compiler == "gcc" { ("-std=c99", "--shared") } else { ("-std=c++11", "--static") };
        output_of(
            Command::new(compiler)
                .args([standard, "-Wall", "-Wextra", "-Werror", "-pedantic", "-s", "-o"])
                .arg(self.path("program"))
                .args(sources)
                .args(self.pkg_config(&["--cflags", "--libs", linking]).split_whitespace())
                .args(flags),
        );
        let mut program = Command::new(self.path("program"));
        program.current_dir(&self.0).env_clear().env("LD_LIBRARY_PATH", self.path("lib"));
        program.env("CUSTRATA_DRIVER", built("libcustrata_sim_dylib.so"));
        program
    }

    fn compile_c(&self, code: &str) -> Command {
        fs::write(self.path("program.c"), code).unwrap();
        self.compile("gcc", &[self.path("program.c")], &[])
    }
}

#[test]
fn the_c_program_passes_with_the_shared_library() {
    let prefix = Prefix::with("libcustrata_capi.so");
    let sources = ["main", "runtimes", "memory", "objects"];
    let sources = sources.map(|name| source(&format!("tests/c/{name}.c")));
    let mut program = prefix.compile("gcc", &sources, &["-pthread", "-ldl"]);
    program.arg("cache");
    for seed in ["0", "1", "2"] {
        let output = output_of(program.env("CUSTRATA_SIM_SEED", seed));
        assert!(output.ends_with(&format!("custrata {VERSION} passed\n")), "{output}");
    }
    assert_eq!(prefix.pkg_config(&["--modversion"]).trim(), VERSION);
}

#[test]
fn the_cpp_program_passes_with_the_static_library_and_never_falls_back() {
    let prefix = Prefix::with("libcustrata_capi.a");
    let mut program = prefix.compile("g++", &[source("tests/static.cpp")], &[]);
    assert_eq!(output_of(&mut program), "passed\n");
    let refusal = output_of(program.env("CUSTRATA_DRIVER", prefix.path("missing.so")));
    assert!(refusal.starts_with("CUSTRATA_ERROR_NO_DRIVER: "), "{refusal}");
    assert!(refusal.contains("missing.so"), "{refusal}");
}

#[test]
fn the_manuals_program_runs() {
    let manual = fs::read_to_string(source("../../docs/c.md")).unwrap();
    let code = manual.split("```c\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(output_of(&mut Prefix::with("libcustrata_capi.so").compile_c(code)), "part 40\n");
}

#[test]
fn every_status_of_the_header_has_its_name() {
    let constants =
        HEADER.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
    let is_status = |name: &&str| *name == "CUSTRATA_OK" || name.starts_with("CUSTRATA_ERROR_");
    let names: Vec<_> = constants.map(|(name, _)| name).filter(is_status).collect();
    let code = format!(
        "#include <custrata.h>\n#include <stdio.h>\n\
         int main(void) {{ for (int i = 0; i <= {}; i++) puts(custrata_status_name(i)); }}\n",
        names.len()
    );
    let output = output_of(&mut Prefix::with("libcustrata_capi.so").compile_c(&code));
    assert_eq!(output, names.join("\n") + "\nCUSTRATA_ERROR_UNKNOWN\n");
}

#[test]
fn the_libraries_export_the_headers_functions_and_none_of_the_drivers() {
    let code = HEADER.lines().filter(|line| !line.trim_start().starts_with('/'));
    let declared = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let mut declared: Vec<_> = declared.collect();
    declared.sort_unstable();
    for (library, table) in
        [("libcustrata_capi.so", "--dyn-syms"), ("libcustrata_capi.a", "--syms")]
    {
        let symbols =
            output_of(Command::new("readelf").args(["--wide", table]).arg(built(library)));
        let global = symbols.lines().filter(|line| line.contains(" GLOBAL "));
        let names = global.filter_map(|line| line.rsplit(' ').next());
        let mut names: Vec<_> = names.filter(|name| name.starts_with("cu")).collect();
        names.sort_unstable();
        names.dedup();
        assert_eq!(names, declared, "{library}");
    }
}
