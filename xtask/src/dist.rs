//! Builds a wheel and a tarball for each CPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::machine::CommandExt as _;
use crate::manylinux::{self, Cpu};
use crate::workspace;

const BINARIES: [&str; 4] = ["memprof", "gpumemprof", "tfmemprof", "gpu-profiler"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/memprof"),
    ("fish", "fish/vendor_completions.d/memprof.fish"),
    ("zsh", "zsh/site-functions/_memprof"),
];

/// Returns the output directory.
pub fn build(cpus: &[Cpu]) -> Result<PathBuf> {
    let (native, dir) = (workspace::build_memprof()?, workspace::target().join("dist"));
    let _ = fs::remove_dir_all(&dir);
    for &cpu in cpus {
        let memprof = manylinux::build(cpu)?;
        // maturin refuses a binary that needs a newer glibc than the policy's.
        let mut maturin = Command::new(workspace::tools_python()?.with_file_name("maturin"));
        maturin.args(["build", "--release", "--quiet", "--compatibility", manylinux::POLICY]);
        maturin.arg("--out").arg(&dir).current_dir(workspace::root());
        manylinux::configure(&mut maturin, cpu)?.run()?;
        tarball(cpu, &memprof, &native, &dir)?;
    }
    eprintln!("The wheels and the tarballs are in {}", dir.display());
    Ok(dir)
}

/// The tarball unpacks over a prefix such as /usr/local. `native` writes its documentation.
fn tarball(cpu: Cpu, memprof: &Path, native: &Path, dir: &Path) -> Result<()> {
    let name = format!("memprof-{}-{}-linux", env!("CARGO_PKG_VERSION"), cpu.name());
    let staging = tempfile::tempdir_in(dir)?;
    let staged_path = |path: &str| {
        let path = staging.path().join(&name).join(path);
        fs::create_dir_all(path.parent().context("the path has no parent directory")?)?;
        anyhow::Ok(path)
    };
    for binary in BINARIES {
        fs::copy(memprof.with_file_name(binary), staged_path(&format!("bin/{binary}"))?)?;
    }
    for (shell, path) in COMPLETIONS {
        let script = Command::new(native).args(["completions", shell]).read()?;
        fs::write(staged_path(&format!("share/{path}"))?, script + "\n")?;
    }
    let manual = staged_path("share/man/man1")?;
    fs::create_dir(&manual)?;
    Command::new(native).arg("manual").arg(manual).run()?;
    let docs = staged_path("share/doc/memprof")?;
    fs::create_dir(&docs)?;
    Command::new("cp")
        .args(["-r", "README.md", "docs", "deploy"])
        .arg(docs)
        .current_dir(workspace::root())
        .run()?;
    Command::new("tar")
        .args(["--owner=0", "--group=0", "-czf"])
        .arg(dir.join(format!("{name}.tar.gz")))
        .arg(&name)
        .current_dir(staging.path())
        .run()
}
