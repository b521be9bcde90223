//! Virtual environments, and the wheel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Result, root, run, target_dir};

const ZIG: &str = "ziglang==0.17.1";

pub fn package() -> PathBuf {
    root().join("crates/custrata-python")
}

pub struct Venv(PathBuf);

impl Venv {
    pub fn create(folder: &Path) -> Result<Self> {
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(folder)).map_err(
            |error| format!("{error}\ninstall Python 3.11 or later, with its `venv` module"),
        )?;
        Ok(Self(folder.into()))
    }

    /// `target/venv`, with the pinned tools and test dependencies.
    pub fn for_development() -> Result<Self> {
        let (folder, pins) = (target_dir().join("venv"), package().join("requirements-test.txt"));
        let installed = folder.join("installed.txt");
        if fs::read(&installed).ok() != Some(fs::read(&pins)?) {
            run(Self::create(&folder)?.pip_install().arg("--requirement").arg(&pins))?;
            fs::copy(pins, installed)?;
        }
        Ok(Self(folder))
    }

    /// Adds PyTorch and what is built on it, for the tests of offloading. Its wheels hold 5 GB, so
    /// this takes uv, which unpacks them as they arrive.
    pub fn install_torch(&self) -> Result<()> {
        let mut uv = self.python();
        uv.args(["-m", "uv", "pip", "install", "--quiet", "--system-certs", "--python"]);
        uv.arg(self.0.join("bin/python")).current_dir(package());
        run(uv.args(["-r", "requirements-test.txt", "-r", "requirements-torch.txt"]))
    }

    pub fn python(&self) -> Command {
        Command::new(self.0.join("bin/python"))
    }

    pub fn pip_install(&self) -> Command {
        let mut pip = self.python();
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
        pip
    }

    /// A wheel for this machine.
    pub fn build_wheel(&self, folder: &Path, profile: &str) -> Result<()> {
        run(&mut self.maturin(folder, profile)?)
    }

    /// A wheel for any Linux with glibc 2.28. Only the linking differs from [`Venv::build_wheel`],
    /// so the two share a build. maturin refuses a wheel that needs a newer symbol or another
    /// library.
    pub fn build_portable_wheel(&self, folder: &Path, profile: &str) -> Result<()> {
        run(self.pip_install().arg(ZIG))?;
        let linker = root().join("xtask/src/manylinux-linker.sh");
        let mut maturin = self.maturin(folder, profile)?;
        maturin.args(["--compatibility", "manylinux_2_28", "--auditwheel", "check", "--"]);
        maturin.arg(format!("-Clinker={}", linker.display()));
        run(maturin.env("ZIG_PYTHON", self.0.join("bin/python")))
    }

    fn maturin(&self, folder: &Path, profile: &str) -> Result<Command> {
        let mut maturin = Command::new(self.0.join("bin/maturin"));
        maturin.current_dir(package()).args(["build", "--strip", "--profile", profile]);
        maturin.arg("--out").arg(std::path::absolute(folder)?);
        Ok(maturin)
    }
}
