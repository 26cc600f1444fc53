//! One walk, from the roots to the holders of each device.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::crawl::{self, Crawl};
use super::inventory::Inventory;
use super::naming::{Namer, Tree};
use super::objects::Objects;
use super::owners::Owners;
use super::pages::Pages;
use super::python::{Interpreter, Python};
use super::retention::Retention;
use super::torch::{Autograd, Classes, Tensors};
use super::{blocks, holders, modules, roles};
use crate::allocator::MemoryReader;
use crate::model::{BlockState, BlockTable, Device, DeviceHeap, HeapWalk, WalkFailure, total};

/// The whole walk may take this many times as long as its first reading, and deletions are worked
/// out only within this many times.
const TOTAL_FACTOR: u32 = 3;
const DELETIONS_FACTOR: u32 = 2;
/// Blocks that no root reaches are worth a second reading if they are this share of all.
const MIN_UNREACHED_SHARE: u64 = 1000;

/// A first reading that reaches either limit gives what it has, and the walk is marked as cut.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub time: Duration,
    /// Each object takes about 100 bytes of memprof's memory while the walk lasts.
    pub objects: usize,
}

/// `tables` has the block table of each GPU, from just before, where one could be read.
pub fn walk(
    memory: &dyn MemoryReader,
    interpreter: &Interpreter,
    tables: &BTreeMap<Device, BlockTable>,
    limits: Limits,
) -> Result<HeapWalk, WalkFailure> {
    let start = Instant::now();
    let pages = &Pages::new(memory, start + limits.time);
    let (python, classes) = (&Python::new(pages, interpreter), &Classes::new(pages));
    let failure = |otherwise| if pages.is_late() { WalkFailure::TimedOut } else { otherwise };
    let modules = python.modules().ok_or_else(|| failure(WalkFailure::UnknownLayout))?;
    python.lookup(modules, "torch").ok_or_else(|| failure(WalkFailure::NoTorch))?;
    let tensors = &Tensors::new(classes, python);
    let objects = &Objects { python, classes, tensors, autograd: Autograd::new(tensors), modules };

    let Crawl { graph, objects: count, is_cut, has_tensors, storages } =
        crawl::crawl(objects, limits.objects);
    if has_tensors && !tensors.has_layout() {
        return Err(failure(WalkFailure::UnknownLayout));
    }
    log::debug!(
        "heap: {count} objects, of which {} lead to tensors, in {:?}",
        graph.nodes.len(),
        start.elapsed()
    );
    pages.restart(start + limits.time * TOTAL_FACTOR);
    let (mut graph, mut was_busy) = crawl::recheck(objects, graph);
    let blocks = blocks::held_blocks(&mut graph, objects, &storages, tables);
    let (namer, retention) = (&Namer::new(&graph, objects), Retention::new(&graph));
    let mut tree = Tree::new(namer);
    // In a walk that is cut, any object may have holders that were not read.
    if !is_cut {
        let bytes = |test: &dyn Fn(usize) -> bool| {
            total(
                blocks
                    .iter()
                    .filter(|it| it.storages.iter().all(|&id| test(id)))
                    .map(|it| it.bytes),
            )
        };
        let unreached = bytes(&|id| tree.places[id].is_none() && retention.is_live[id]);
        // An object that is newer than the reading of its holder also seems to have none.
        if !was_busy
            && unreached > bytes(&|_| true) / MIN_UNREACHED_SHARE
            && start.elapsed() < limits.time
        {
            let first = crawl::natively_held(&graph);
            let second = crawl::crawl(objects, limits.objects);
            was_busy = second.is_cut || !first.is_subset(&crawl::natively_held(&second.graph));
            if !was_busy {
                tree.add_native_holders(&first);
            }
        }
        tree.add_cycles(&retention.is_live);
    }
    let (roles, (modules, groups)) = (roles::storage_roles(&tree), modules::module_groups(&tree));

    let mut by_device: BTreeMap<_, Vec<_>> =
        tables.keys().map(|&device| (device, Vec::new())).collect();
    blocks.iter().for_each(|block| by_device.entry(block.device).or_default().push(block));
    let mut devices = Vec::new();
    for (device, all) in by_device {
        let mut placed = holders::place(&tree, &all);
        let mut holders = holders::holders(&tree, &mut placed);
        let inventory = Inventory { tree: &tree, roles: &roles, groups: &groups };
        let ((tensors, has_all_roles), by_module) =
            (inventory.tensors(&placed), inventory.by_module(&placed));
        let trained = inventory.trained(&placed);
        let retention = Some(&retention).filter(|_| !is_cut);
        let owners =
            Owners { retention, blocks: &all, deadline: start + limits.time * DELETIONS_FACTOR };
        owners.add_to(&mut holders, &placed, &mut tree);
        devices.push(DeviceHeap {
            device,
            allocated: tables.get(&device).map(|table| table.bytes_in(BlockState::ActiveAllocated)),
            omitted: total(placed.iter().filter(|it| it.holder.is_none()).map(|it| it.block.bytes)),
            holders,
            tensors,
            has_all_roles: has_all_roles && !is_cut,
            by_module,
            trained,
        });
    }
    // Names that were read after the deadline would be wrong.
    if pages.is_late() {
        return Err(WalkFailure::TimedOut);
    }
    log::debug!("heap: named in {:?}", start.elapsed());
    Ok(HeapWalk {
        objects: count as u64,
        is_cut,
        was_busy,
        devices,
        modules,
        ..HeapWalk::default()
    })
}
