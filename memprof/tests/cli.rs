//! The binary, as far as it goes without privilege.

#![expect(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::fs;

use assert_cmd::cargo::cargo_bin_cmd;
use tempfile::TempDir;

struct Workspace(TempDir);

impl Workspace {
    /// With a recording, `a.memprof`, of this process's counters.
    fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.succeeds(&format!(
            "monitor --pid {} --no-children --duration 50ms --output a.memprof",
            std::process::id()
        ));
        workspace
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, arguments: &str, code: i32) -> std::process::Output {
        cargo_bin_cmd!("memprof")
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .assert()
            .code(code)
            .get_output()
            .clone()
    }

    fn succeeds(&self, arguments: &str) -> String {
        String::from_utf8(self.run(arguments, 0).stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, cause: &str, fix: &str) {
        let message = String::from_utf8(self.run(arguments, 1).stderr).unwrap();
        assert!(message.contains(cause) && message.contains(fix), "{arguments}: {message}");
    }
}

#[test]
fn analyze_gives_the_documented_json() {
    let workspace = Workspace::new();
    workspace.succeeds("analyze a.memprof a.memprof --timeline=5 --output report.json");
    let summary: serde_json::Value =
        serde_json::from_slice(&fs::read(workspace.path("report.json")).unwrap()).unwrap();

    assert_eq!((&summary["schema_version"], &summary["lost_events"]), (&1.into(), &0.into()));
    let process = &summary["processes"][1];
    assert_eq!((&process["pid"], &process["recording"]), (&std::process::id().into(), &1.into()));
    let host = &process["devices"][0];
    assert!(
        host["device"] == "cpu"
            && host["allocated_bytes"].is_null()
            && host["used_bytes"].as_u64() > Some(0)
    );
    assert_eq!(host["timeline"].as_array().unwrap().len(), 5);
}

#[test]
fn bad_arguments_exit_with_1_and_say_what_to_do() {
    let workspace = Workspace::new();
    workspace.fails("track --pid 4194303", "no process has PID 4194303", "memprof info");
    workspace.fails("track --level all", "invalid value", "counters, driver, tensor");
    workspace.fails("monitor --duration 0", "invalid value", "positive time");
    workspace.fails("monitor --interval 1ms", "invalid value", "10ms");
    workspace.fails("monitor --output nowhere/x", "directory does not exist", "--output");
    workspace.fails("monitor --output . --force", "not a file", "--output");
    workspace.fails("info --device 99", "no device '99'", "cpu");
    workspace.fails("analyze a.memprof --blocks", "--blocks", "--format json");
}

#[test]
fn a_recording_is_replaced_only_when_asked() {
    let workspace = Workspace::new();
    let original = fs::read(workspace.path("a.memprof")).unwrap();
    std::os::unix::fs::symlink("a.memprof", workspace.path("link")).unwrap();

    workspace.fails("monitor --duration 50ms --output a.memprof", "already exists", "--force");
    workspace.fails("analyze a.memprof --output a.memprof", "is a recording", "another name");
    workspace.succeeds("monitor --duration 50ms --output link --force");
    assert!(fs::read(workspace.path("a.memprof")).unwrap() == original, "the link was followed");
    workspace.succeeds("monitor --duration 50ms --output a.memprof --force");
    assert!(fs::read(workspace.path("a.memprof")).unwrap() != original);
}

#[test]
fn a_wrong_file_gets_its_cause_and_its_fix() {
    let workspace = Workspace::new();
    let recording = fs::read(workspace.path("a.memprof")).unwrap();
    let mut newer = recording.clone();
    newer[63] = 99;
    // The state, on the second page, would show that the file is of format 2 after all.
    newer[4096..8192].fill(0);
    for (contents, cause, fix) in [
        (&newer[..], "newer memprof", "Upgrade"),
        (&recording[..recording.len() / 2], "is damaged", "copy the original"),
        (b"", "is empty", "record again"),
        (b"time,bytes\n", "not a memprof recording", "needs a header"),
        (b"\x7fELF\x00", "not a memprof recording", "memprof run"),
        (b"\x1f\x8b\x00", "gzip data is cut off", "Copy it again"),
        (b"PK\x03\x04\x00", "a zip archive", "_dump_snapshot"),
    ] {
        fs::write(workspace.path("wrong"), contents).unwrap();
        workspace.fails("analyze wrong", cause, fix);
    }
    workspace.fails("analyze missing", "No such file", "memprof run");
    fs::create_dir(workspace.path("empty")).unwrap();
    workspace.fails("analyze empty", "holds no recording", "Give a file");
}

#[test]
fn a_file_in_a_code_page_gives_the_same_figures_and_a_warning() {
    let workspace = Workspace(tempfile::tempdir().unwrap());
    let analyze = |operation: &[u8]| {
        let table = [b"timestamp,allocated_memory,operation\n1.5,4096,", operation].concat();
        fs::write(workspace.path("a.csv"), table).unwrap();
        let output = workspace.run("analyze a.csv", 0);
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let [report, warning] = analyze(b"caf\xe9");

    assert!(report.contains("4.0 KiB"), "{report}");
    assert!(warning.contains("a.csv is not valid UTF-8") && warning.contains("Save it as UTF-8"));
    assert_eq!(analyze("café".as_bytes()), [report, String::new()]);
}

/// The figures are those of `torch.cuda.memory_stats()` in the job. Never record this file again.
#[test]
fn format_1_still_opens() {
    let workspace = Workspace(tempfile::tempdir().unwrap());
    fs::write(workspace.path("old"), include_bytes!("format-1.memprof")).unwrap();
    let summary: serde_json::Value =
        serde_json::from_str(&workspace.succeeds("analyze old --format json")).unwrap();

    let gpu = &summary["processes"][0]["devices"][0];
    let figures = ["allocated_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "allocations"];
    assert_eq!(
        figures.map(|it| gpu[it].as_u64().unwrap()),
        [1_130_395_648, 2_139_414_528, 2_206_203_904, 6621]
    );
    assert_eq!(summary["findings"][0]["cause"], "oversized_request");
    assert_eq!(summary["findings"][1]["site"]["function"], "evaluate");
    assert_eq!(summary["processes"][0]["rank"], 0);
}

#[test]
fn whatif_replays_format_1_as_an_estimate_on_a_card_as_people_write_it() {
    let workspace = Workspace(tempfile::tempdir().unwrap());
    fs::write(workspace.path("old"), include_bytes!("format-1.memprof")).unwrap();
    for card in ["8GiB", "8GB", "8g", "8192MiB"] {
        let json = workspace.succeeds(&format!("whatif old --capacity {card} --format json"));
        let answer: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!(answer["capacity_bytes"], 8_u64 << 30, "{card}");
        assert_eq!(answer["exact"], false);
        assert_eq!(answer["peak_reserved_bytes"], 2_206_203_904_u64);
    }
    let pasted = "whatif old --alloc-conf PYTORCH_ALLOC_CONF='max_split_size_mb:64'";
    assert!(workspace.succeeds(pasted).contains("  max_split_size_mb:64\n"));
}

#[test]
fn whatif_names_what_is_wrong_with_its_input() {
    let workspace = Workspace::new();
    workspace.fails("whatif a.memprof", "recorded at level counters", "--level tensor");
    workspace.fails("whatif a.memprof --capacity 24", "invalid value '24'", "such as 24GiB");
    workspace.fails("whatif a.memprof --alloc-conf split:1", "`split` is not", "max_split_size_mb");
    workspace.fails("whatif a.memprof a.memprof --batch 4", "one size for each", "--batch 4,7");
}
