//! Matches storages with the blocks that they lie in.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::graph::{Graph, NodeId};
use super::objects::Objects;
use super::reference::Kind;
use super::torch::StorageInfo;
use crate::model::{BlockState, BlockTable, Device};

pub struct HeldBlock {
    pub device: Device,
    pub address: u64,
    pub bytes: u64,
    /// The size of its first storage, which the allocator may have rounded up.
    pub storage_bytes: u64,
    pub storages: Vec<NodeId>,
}

/// On a device with no table, a storage is a block unless it lies in another. One that differs from
/// `first_seen`, or has been freed, is left out.
pub fn held_blocks(
    graph: &mut Graph,
    objects: &Objects,
    first_seen: &FxHashMap<u64, StorageInfo>,
    tables: &BTreeMap<Device, BlockTable>,
) -> Vec<HeldBlock> {
    let storages = graph.ids().filter(|&id| graph.nodes[id].kind == Kind::Storage);
    let unchanged = |id: NodeId| {
        let address = graph.nodes[id].address;
        let now =
            objects.identify(Kind::Storage, address).and(objects.tensors.storage_info(address))?;
        first_seen.get(&address).is_none_or(|&before| before == now).then_some((now, id))
    };
    let mut storages: Vec<_> = storages.filter_map(unchanged).collect();
    storages.sort_unstable_by_key(|(it, _)| (it.device, it.address, Reverse(it.bytes)));
    let live = tables.iter().flat_map(|(&device, table)| {
        let live = table.blocks().filter(|(.., block)| block.state == BlockState::ActiveAllocated);
        live.map(move |(_, address, block)| ((device, address), block))
    });
    let live: BTreeMap<_, _> = live.collect();
    let in_table = |storage: StorageInfo| {
        let (&(device, address), block) =
            live.range(..=(storage.device, storage.address)).next_back()?;
        // A later tensor can have the address of a block that has been freed since the table.
        let is_same =
            !storage.owns_data || (address, block.requested) == (storage.address, storage.bytes);
        let fits = storage.address + storage.bytes <= address.saturating_add(block.size);
        (device == storage.device && is_same && fits).then_some((address, block.size))
    };

    let mut blocks: Vec<HeldBlock> = Vec::new();
    for (storage, id) in storages {
        let StorageInfo { device, bytes: storage_bytes, .. } = storage;
        // Memory that a storage has borrowed has an owner of its own.
        graph.nodes[id].has_unknown_holder |= !storage.owns_data && device == Device::Cpu;
        let own = Some((storage.address, storage.bytes));
        let Some((address, bytes)) =
            (if tables.contains_key(&device) { in_table(storage) } else { own })
        else {
            continue;
        };
        // Memory that an allocator gave to this storage is part of no other.
        let is_in = |it: &&mut HeldBlock| {
            it.device == device
                && address - it.address < if storage.owns_data { 1 } else { it.bytes }
        };
        match blocks.last_mut().filter(is_in) {
            Some(block) => block.storages.push(id),
            None => {
                blocks.push(HeldBlock { device, address, bytes, storage_bytes, storages: vec![id] })
            }
        }
    }
    blocks
}
