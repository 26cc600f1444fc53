use super::*;

const GPU: Device = Device::Gpu(0);

fn settings(conf: &str, at_run_time: bool) -> Extension {
    Extension::AllocatorSettings { conf: conf.into(), at_run_time }
}

fn limit(gpu: u8, bytes: u64) -> Extension {
    Extension::MemoryLimit { device: Device::Gpu(gpu), bytes }
}

fn config(ledger: &Ledger) -> Vec<Extension> {
    process(ledger).allocator_config.checkpoint().collect()
}

#[test]
fn a_request_leaves_no_mark_on_the_ledger() {
    let request = Request::encode(Some(Request { size: 100, stream: 7 }), GPU);
    let ledger = fold_kinds([request, alloc(0xa00, 512)]);
    assert_eq!(ledger.events, fold_kinds([alloc(0xa00, 512)]).events);
    assert!(process(&ledger).calls.is_empty());
}

#[test]
fn a_checkpoint_has_the_setup_that_is_in_force() {
    let version = || Extension::TorchVersion("2.6.0".into());
    let changes = ["a:1", "b:1", "a:1"].map(|conf| settings(conf, true));
    let limits = [limit(0, 10), limit(1, 10), limit(0, 20), limit(1, Extension::NO_LIMIT)];
    let all = [version(), settings("", false)].into_iter().chain(changes).chain(limits);
    let ledger = fold_kinds(all.map(|it| Fact::from(it).into()));

    assert_eq!(
        config(&Ledger::from_iter(&ledger.checkpoint(ledger.duration))),
        [
            version(),
            settings("", false),
            settings("b:1", true),
            settings("a:1", true),
            limit(0, 20)
        ]
    );
}

#[test]
fn an_exec_resets_the_setup() {
    let facts = [settings("a:1", false).into(), limit(0, 10).into(), Fact::Exec];
    assert_eq!(config(&fold_kinds(facts.map(EventKind::from))), []);
}
