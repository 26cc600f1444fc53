use super::*;

const PID: u32 = 4000;

/// A `/proc/PID/stat` with parent 7, group 8, session 9, start time 1,234 and its stack at 4,096.
fn parse_stat(state: char, flags: u32, threads: u32) -> Option<ProcessStat> {
    let text = format!(
        "{PID} (a) (b c) {state} 7 8 9 0 -1 {flags} 0 0 0 0 150 50 0 0 20 0 {threads} 0 1234 0 0 0 \
         0 0 4096 0 0 0 0 0 0 0 0 0 17 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n"
    );
    from_stat(PID, &Stat::from_read(text.as_bytes()).unwrap())
}

fn process(pid: u32, parent: u32) -> ProcessStat {
    ProcessStat { id: ProcessId::new(pid, 1), parent, ..parse_stat('S', 0, 1).unwrap() }
}

#[test]
fn stat_is_parsed_past_a_name_with_parentheses() {
    let stat = parse_stat('R', 0x40_0040, 1).unwrap();
    assert_eq!((stat.id, stat.cpu_time), (ProcessId::new(PID, 1234), Duration::from_secs(2)));
    assert_eq!((stat.parent, stat.group, stat.session, stat.stack), (7, 8, 9, 4096));
    assert_eq!((stat.is_running, stat.is_fork, stat.is_on_cpu), (true, true, true));
    let stat = parse_stat('S', 0x40_0000, 1).unwrap();
    assert_eq!((stat.is_running, stat.is_fork, stat.is_on_cpu), (true, false, false));
}

#[test]
fn a_zombie_is_running_while_it_has_other_threads() {
    assert_eq!(
        [1, 2].map(|threads| parse_stat('Z', 0, threads).unwrap().is_running),
        [false, true]
    );
}

#[test]
fn a_kernel_thread_is_no_process() {
    assert!(parse_stat('S', 0x20_8040, 1).is_none());
}

#[test]
fn a_command_keeps_empty_arguments_but_not_its_padding() {
    assert_eq!(parse_command(b"python\0\0train.py\0"), ["python", "", "train.py"]);
    assert_eq!(parse_command(b"ray::Worker\0\0\0\0"), ["ray::Worker"]);
    assert_eq!(parse_command(b""), [""; 0]);
}

#[test]
fn descendants_come_parents_first_and_exclude_memprof_and_its_children() {
    let own = std::process::id();
    let root = if own < PID { PID } else { 100 };
    let candidates = vec![
        process(root + 2, root + 1),
        process(root + 1, root),
        process(root + 3, root + 9),
        process(own, root),
        process(root + 4, own),
    ];
    let found = descendants(|pid| pid == root, candidates);
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.id.pid())), [root + 1, root + 2]);
}

#[test]
fn a_fork_whose_stack_is_not_its_parents_was_adopted() {
    let is_adopted = |child_stack, parent_stack| {
        let child = ProcessStat { is_fork: true, stack: child_stack, ..process(PID, 7) };
        is_adopted_by(&child, &ProcessStat { stack: parent_stack, ..process(7, 1) }, || true)
    };
    assert!(is_adopted(0x1000, 0x2000));
    assert!(!is_adopted(0x1000, 0x1000));
    assert!(!is_adopted(0x1000, 0), "the parent's stack is hidden");
}

#[test]
fn a_process_without_its_group_leader_was_adopted_unless_it_is_in_a_pipeline() {
    let is_adopted = |session, is_leader_running| {
        let child = ProcessStat { group: 30, session, ..process(PID, 7) };
        is_adopted_by(&child, &process(7, 1), || is_leader_running)
    };
    assert!(is_adopted(20, false));
    assert!(!is_adopted(20, true));
    assert!(!is_adopted(9, false), "it is in its parent's session");
}
