//! The wheel, and the tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::machine::CommandExt as _;
use crate::workspace;

const PROGRAMS: [&str; 4] = ["memprof", "gpumemprof", "tfmemprof", "gpu-profiler"];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/memprof"),
    ("fish", "fish/vendor_completions.d/memprof.fish"),
    ("zsh", "zsh/site-functions/_memprof"),
];

/// Returns the folder that has both.
pub fn build() -> Result<PathBuf> {
    let (memprof, folder) = (workspace::build_memprof()?, workspace::target().join("dist"));
    let _ = fs::remove_dir_all(&folder);
    Command::new(workspace::tools_python()?.with_file_name("maturin"))
        .args(["build", "--release", "--quiet", "--out"])
        .arg(&folder)
        .current_dir(workspace::root())
        .run()?;
    tarball(&memprof, &folder)?;
    eprintln!("The wheel and the tarball are in {}", folder.display());
    Ok(folder)
}

/// It unpacks over a prefix such as /usr/local.
fn tarball(memprof: &Path, folder: &Path) -> Result<()> {
    let name = format!("memprof-{}-{}-linux", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let staging = tempfile::tempdir_in(folder)?;
    let place = |path: &str| {
        let path = staging.path().join(&name).join(path);
        fs::create_dir_all(path.parent().context("it has no folder")?)?;
        anyhow::Ok(path)
    };
    for program in PROGRAMS {
        fs::copy(memprof.with_file_name(program), place(&format!("bin/{program}"))?)?;
    }
    for (shell, path) in COMPLETIONS {
        let script = Command::new(memprof).args(["completions", shell]).read()?;
        fs::write(place(&format!("share/{path}"))?, script + "\n")?;
    }
    let manual = place("share/man/man1")?;
    fs::create_dir(&manual)?;
    Command::new(memprof).arg("manual").arg(manual).run()?;
    let documents = place("share/doc/memprof")?;
    fs::create_dir(&documents)?;
    Command::new("cp")
        .args(["-r", "README.md", "docs", "deploy"])
        .arg(documents)
        .current_dir(workspace::root())
        .run()?;
    Command::new("tar")
        .args(["--owner=0", "--group=0", "-czf"])
        .arg(folder.join(format!("{name}.tar.gz")))
        .arg(&name)
        .current_dir(staging.path())
        .run()
}
