//! Installs the project in each documented way, outside the checkout, and runs the manual's
//! programs there on the simulator.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::folder::files_in;
use crate::python::Venv;
use crate::{Result, capi, cargo, dist, output, root, run, simulator, target_dir};

struct Sandbox {
    folder: PathBuf,
    simulator: PathBuf,
}

pub fn check() -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let sandbox = Sandbox { folder: temporary.path().into(), simulator: simulator::library()? };
    let dist = sandbox.folder.join("dist");
    dist::write(&dist, "dev")?;
    let url = sandbox.repository()?;

    eprintln!("checking the crates");
    let (whole, layer) = (program("README.md", "rust", 0)?, program("docs/guide.md", "rust", 1)?);
    let from_git = sandbox.new_crate("from-git", &whole)?;
    run(sandbox.cargo_in(&from_git).args(["add", "custrata", "--git", &url, "--features=sim"]))?;
    let from_packages = sandbox.new_crate("from-packages", &whole)?;
    sandbox.unpack(&dist.join("crates"))?;
    sandbox.use_packages(&from_packages)?;
    let manifest = fs::read_to_string(from_packages.join("Cargo.toml"))?;
    let dependency = "custrata = { version = '*', features = ['sim'] }\n";
    fs::write(from_packages.join("Cargo.toml"), manifest + dependency)?;
    for folder in [from_git, from_packages] {
        // This program brings its own simulator, which has the built-in kernels.
        run(sandbox.cargo_in(&folder).arg("run").env_remove("CUSTRATA_DRIVER"))?;
    }
    sandbox.run_packaged_doctests()?;
    let one_layer = sandbox.new_crate("one-layer", &layer)?;
    run(sandbox.cargo_in(&one_layer).args(["add", "custrata-driver", "--git", &url]))?;
    run(sandbox.cargo_in(&one_layer).arg("run"))?;

    sandbox.run_command(&url)?;
    sandbox.run_wheel(&dist)?;
    sandbox.run_c(&dist.join("c"))?;
    eprintln!("every install works");
    Ok(())
}

/// The `index`th block of code in `language` on a page.
fn program(page: &str, language: &str, index: usize) -> Result<String> {
    let text = fs::read_to_string(root().join(page))?;
    let blocks = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let mut blocks = blocks.filter(|(tags, _)| tags.trim().split(',').next() == Some(language));
    let (_, code) = blocks.nth(index).ok_or(format!("{page} has too few {language} programs"))?;
    Ok(code.to_owned())
}

impl Sandbox {
    fn prepare(&self, mut command: Command) -> Command {
        command.current_dir(&self.folder).env("CUSTRATA_DRIVER", &self.simulator);
        command
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        self.prepare(Command::new(program.as_ref()))
    }

    fn cargo_in(&self, folder: &Path) -> Command {
        let mut cargo = self.prepare(cargo());
        cargo.current_dir(folder);
        // Shared, so that other people's crates are built once.
        cargo.env("CARGO_TARGET_DIR", target_dir().join("installs")).arg("--quiet");
        cargo
    }

    /// Commits the working tree to a new repository, and returns its address.
    fn repository(&self) -> Result<String> {
        let repository = self.folder.join("custrata.git");
        run(self.command("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
        for step in [["add", "--all", "."], ["commit", "--quiet", "--message=Snapshot"]] {
            let mut git = Command::new("git");
            git.current_dir(root()).env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".");
            // The user's hooks and signing have no part in this.
            git.env("GIT_CONFIG_GLOBAL", "/dev/null");
            run(git.args(["-c", "user.name=xtask", "-c", "user.email="]).args(step))?;
        }
        Ok(format!("file://{}", repository.display()))
    }

    /// Makes a crate of `source`, and returns its folder.
    fn new_crate(&self, name: &str, source: &str) -> Result<PathBuf> {
        run(self.cargo_in(&self.folder).args(["new", "--vcs=none", name]))?;
        fs::write(self.folder.join(name).join("src/main.rs"), source)?;
        Ok(self.folder.join(name))
    }

    /// Unpacks the packages, and has every crate in the folder use them.
    fn unpack(&self, packages: &Path) -> Result<()> {
        let mut patches = "[patch.crates-io]\n".to_owned();
        for package in files_in(packages, "crate")? {
            run(self.command("tar").arg("-xzf").arg(&package))?;
            let folder = package.file_stem().unwrap_or_default().to_string_lossy();
            let (name, _version) = folder.rsplit_once('-').unwrap_or_default();
            patches += &format!("{name}.path = '{}'\n", self.folder.join(&*folder).display());
            require_files(&self.folder.join(&*folder), &["README.md", "LICENSE-MIT"])?;
        }
        Ok(fs::write(self.folder.join("patches.toml"), patches)?)
    }

    fn use_packages(&self, in_crate: &Path) -> Result<()> {
        fs::create_dir(in_crate.join(".cargo"))?;
        fs::copy(self.folder.join("patches.toml"), in_crate.join(".cargo/config.toml"))?;
        Ok(())
    }

    fn run_packaged_doctests(&self) -> Result<()> {
        let facade = self.folder.join(format!("custrata-{}", capi::version()?));
        self.use_packages(&facade)?;
        run(self.cargo_in(&facade).args(["test", "--doc"]).env_remove("CUSTRATA_DRIVER"))
    }

    fn run_command(&self, url: &str) -> Result<()> {
        eprintln!("checking the command");
        run(self.cargo_in(&self.folder).args([
            "install",
            "--debug",
            "--root=.",
            "--git",
            url,
            "custrata-cli",
        ]))?;
        let command = || self.command(self.folder.join("bin/custrata"));
        expect(command().args(["info", "--driver", "cuda"]), "H100")?;
        expect(command().args(["completions", "bash"]), "complete -F")
    }

    fn run_wheel(&self, dist: &Path) -> Result<()> {
        eprintln!("checking the wheel");
        let venv = Venv::create(&self.folder.join("venv"))?;
        run(venv.pip_install().args(files_in(dist, "whl")?).arg("numpy"))?;
        for page in ["docs/python.md", "crates/custrata-python/README.md"] {
            run(self.prepare(venv.python()).arg("-c").arg(program(page, "python", 0)?))?;
        }
        let python = |code: &str| {
            let mut python = self.prepare(venv.python());
            python
                .args(["-c", &format!("import custrata, importlib.metadata as m; print({code})")]);
            python
        };
        let file = |name| python(&format!("m.distribution('custrata').read_text('{name}')"));
        expect(&mut file("WHEEL"), "manylinux_2_28")?;
        expect(&mut file("METADATA"), "# custrata")?;
        expect(&mut file("licenses/LICENSE-APACHE"), "Apache License")?;
        self.check_imports(output(&mut python("custrata._native.__file__"))?.trim())
    }

    /// Checks the wheel's imports for what maturin's check of symbol versions cannot see.
    fn check_imports(&self, module: &str) -> Result<()> {
        let imports = output(self.command("nm").args(["--dynamic", "--undefined-only", module]))?;
        let mut required = imports.lines().filter_map(|line| line.trim().strip_prefix("U "));
        // A function that glibc 2.28 lacks still links, with no version.
        let is_missing = |name: &&str| !name.contains('@') && !name.contains("Py");
        if let Some(name) = required.find(is_missing) {
            return Err(format!("the wheel needs {name}, which manylinux_2_28 lacks").into());
        }
        // If the wheel had its own copy of either function, its exceptions would crash PyTorch.
        let shared = ["__cxa_throw@", "_Unwind_Resume@"];
        let own = shared.iter().find(|name| !imports.contains(*name));
        own.map_or(Ok(()), |name| Err(format!("the wheel must import {name} from GCC").into()))
    }

    fn run_c(&self, prefix: &Path) -> Result<()> {
        eprintln!("checking the C library");
        fs::write(self.folder.join("main.c"), program("docs/c.md", "c", 0)?)?;
        let mut pkg_config = self.command("pkg-config");
        pkg_config.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
        let package = format!("custrata = {}", capi::version()?);
        let flags = output(pkg_config.args(["--cflags", "--libs", &package]))?;
        run(self.command("cc").args(["main.c", "-o", "main"]).args(flags.split_whitespace()))?;
        expect(self.command("readelf").args(["--dynamic", "main"]), capi::SONAME)?;
        let mut main = self.command(self.folder.join("main"));
        expect(main.env("LD_LIBRARY_PATH", prefix.join("lib")), "part 40")
    }
}

fn require_files(folder: &Path, names: &[&str]) -> Result<()> {
    let missing = names.iter().find(|name| !folder.join(name).is_file());
    missing.map_or(Ok(()), |name| Err(format!("{} has no {name}", folder.display()).into()))
}

fn expect(command: &mut Command, wanted: &str) -> Result<()> {
    let text = output(command)?;
    match text.contains(wanted) {
        true => Ok(()),
        false => Err(format!("{command:?} should print {wanted:?}, and printed {text:?}").into()),
    }
}
