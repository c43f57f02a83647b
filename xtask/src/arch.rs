//! The architectures of a release, and building for one that is not this machine's.

use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::{
    ebpf,
    tools::{self, unavailable},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

/// Only the kubectl plugin is for the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Os {
    Linux,
    Darwin,
    Windows,
}

pub type Platform = (Os, Arch);

impl Os {
    /// As krew calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux => "linux",
            Self::Darwin => "darwin",
            Self::Windows => "windows",
        }
    }

    pub fn file_name(self, program: &str) -> String {
        format!("{program}{}", if self == Self::Windows { ".exe" } else { "" })
    }
}

impl Arch {
    pub fn native() -> anyhow::Result<Self> {
        let is_native = |arch: &&Self| arch.machine() == std::env::consts::ARCH;
        let found = Self::value_variants().iter().find(is_native);
        found.copied().ok_or_else(|| unavailable("this needs an amd64 or an arm64 machine"))
    }

    /// As images and Debian call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As Rust, gcc and QEMU call it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self, os: Os) -> String {
        let rest = match os {
            Os::Linux => "unknown-linux-gnu",
            Os::Darwin => "apple-darwin",
            Os::Windows => "pc-windows-msvc",
        };
        format!("{}-{rest}", self.machine())
    }

    /// A `cargo build` of static programs, with Debian's cross compiler as the linker.
    pub fn cross_build(self, sh: &Shell) -> anyhow::Result<Cmd<'_>> {
        let (machine, triple) = (self.machine(), self.triple(Os::Linux));
        let gcc = format!("{machine}-linux-gnu-gcc");
        let package = format!("gcc-{}-linux-gnu", machine.replace('_', "-"));
        let library = format!("/usr/{machine}-linux-gnu/lib/libc.a");
        let its_package = format!("libc6-dev-{}-cross", self.name());
        tools::install(sh, &[(&gcc, &package), (&library, &its_package)])?;
        let build = cmd!(sh, "cargo build --locked --target {triple}")
            .env(format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_")), gcc)
            .env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
        if cmd!(sh, "rustup target add {triple}").quiet().ignore_stderr().run().is_ok() {
            return Ok(build);
        }
        ebpf::with_standard_library(sh, build.args(["-Z", "build-std"]))
    }
}
