//! Builds the wheel and the tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::machine::CommandExt as _;
use crate::workspace;

const BINARIES: [&str; 4] = ["memprof", "gpumemprof", "tfmemprof", "gpu-profiler"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/memprof"),
    ("fish", "fish/vendor_completions.d/memprof.fish"),
    ("zsh", "zsh/site-functions/_memprof"),
];

/// Returns the output directory.
pub fn build() -> Result<PathBuf> {
    let (memprof, dir) = (workspace::build_memprof()?, workspace::target().join("dist"));
    let _ = fs::remove_dir_all(&dir);
    Command::new(workspace::tools_python()?.with_file_name("maturin"))
        .args(["build", "--release", "--quiet", "--out"])
        .arg(&dir)
        .current_dir(workspace::root())
        .run()?;
    tarball(&memprof, &dir)?;
    eprintln!("The wheel and the tarball are in {}", dir.display());
    Ok(dir)
}

/// The tarball unpacks over a prefix such as /usr/local.
fn tarball(memprof: &Path, dir: &Path) -> Result<()> {
    let name = format!("memprof-{}-{}-linux", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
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
        let script = Command::new(memprof).args(["completions", shell]).read()?;
        fs::write(staged_path(&format!("share/{path}"))?, script + "\n")?;
    }
    let manual = staged_path("share/man/man1")?;
    fs::create_dir(&manual)?;
    Command::new(memprof).arg("manual").arg(manual).run()?;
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
