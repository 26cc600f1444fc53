//! `cuMemCreate` and `cuMemMap`, as expandable segments and NCCL use them.

use super::*;
use crate::model::DriverChange::{Created, Mapped, RangeReserved, Released, Retained, Unmapped};

const RANGE: DriverChange = RangeReserved { address: 10_000, size: 10_000 };

fn create(handle: u64, size: u64) -> DriverChange {
    Created { device: GPU, handle, size }
}

/// The driver's live bytes after each change.
fn driver_bytes<const N: usize>(changes: [DriverChange; N]) -> [u64; N] {
    std::array::from_fn(|last| {
        let ledger = fold_kinds(changes[..=last].iter().copied().map(EventKind::Driver));
        process(&ledger).accounts().get(&GPU).and_then(|it| it.driver.bytes.current()).unwrap_or(0)
    })
}

/// Creates 100 bytes, and maps them at `address`.
fn page(address: u64) -> [EventKind; 2] {
    [create(address, 100), Mapped { handle: address, address, size: 100 }].map(EventKind::Driver)
}

#[test]
fn address_space_and_imported_memory_are_not_charged() {
    let imported = Mapped { handle: 9, address: 10_000, size: 500 };
    assert_eq!(driver_bytes([RANGE, imported, create(1, 100)]), [0, 0, 100]);
}

#[test]
fn memory_mapped_twice_counts_once_until_its_last_unmap() {
    let changes = [
        create(1, 100),
        Mapped { handle: 1, address: 1000, size: 100 },
        Mapped { handle: 1, address: 2000, size: 100 },
        Released { handle: 1 },
        Unmapped { address: 1000, size: 100 },
        Unmapped { address: 2000, size: 100 },
    ];
    assert_eq!(driver_bytes(changes), [100, 100, 100, 100, 100, 0]);
}

#[test]
fn a_handle_may_be_reused_while_its_old_memory_is_mapped() {
    let changes = [
        create(1, 100),
        Mapped { handle: 1, address: 1000, size: 100 },
        Released { handle: 1 },
        create(1, 7),
        Unmapped { address: 1000, size: 100 },
        Released { handle: 1 },
    ];
    assert_eq!(driver_bytes(changes), [100, 100, 100, 107, 7, 0]);
}

#[test]
fn a_retained_handle_needs_a_release_of_its_own() {
    let changes = [
        create(1, 100),
        Mapped { handle: 1, address: 1000, size: 100 },
        Retained { handle: 1, address: 1099 },
        Unmapped { address: 1000, size: 100 },
        Released { handle: 1 },
        Released { handle: 1 },
    ];
    assert_eq!(driver_bytes(changes), [100, 100, 100, 100, 100, 0]);
}

#[test]
fn a_mapping_replaces_one_whose_unmap_was_lost() {
    let changes = [
        create(1, 100),
        Mapped { handle: 1, address: 1000, size: 100 },
        Released { handle: 1 },
        create(2, 30),
        Mapped { handle: 2, address: 1000, size: 30 },
    ];
    assert_eq!(driver_bytes(changes), [100, 100, 100, 130, 30]);
}

#[test]
fn a_range_is_the_pools_once_a_block_lies_in_it() {
    let reserved =
        |kinds: &[EventKind]| account(&fold_kinds(kinds.to_vec())).pool.reserved.current();
    let outside_the_range = page(20_000);
    let mut kinds = vec![EventKind::Driver(RANGE)];
    kinds.extend([page(10_000), page(10_100), outside_the_range].concat());
    assert_eq!(reserved(&kinds), None);

    kinds.push(alloc(10_150, 10));
    assert_eq!(reserved(&kinds), Some(200));
    kinds.extend(page(10_200));
    assert_eq!(reserved(&kinds), Some(300));
    kinds.push(EventKind::Driver(Unmapped { address: 10_000, size: 200 }));
    assert_eq!(reserved(&kinds), Some(100));
}

#[test]
fn an_unmap_in_an_unknown_range_makes_reserved_unknown() {
    let reserved = |address| {
        let unmap = EventKind::Driver(Unmapped { address, size: 100 });
        let ledger =
            fold_kinds([EventKind::Driver(RANGE), reported_alloc(10_000, 10, [10, 300]), unmap]);
        account(&ledger).pool.reserved.current()
    };
    assert_eq!([10_200, 50_000].map(reserved), [Some(200), None]);
}
