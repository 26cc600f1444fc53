//! What a walk over a job's Python and C++ heaps has found: which variable keeps each block alive.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::pool::{PoolReadError, ReadFailure};
use super::units::{Nanos, total};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeapWalk {
    pub reason: WalkReason,
    /// The walk names only blocks that were live from this time to its end.
    pub started: Nanos,
    /// How many objects were kept as possible holders.
    pub objects: u64,
    /// The walk stopped at one of its limits, so it may have missed holders.
    pub is_cut: bool,
    /// The job moved tensors during the walk. Those are left unexplained.
    pub was_busy: bool,
    pub devices: Vec<DeviceHeap>,
    /// The tree of `nn.Module`s, with parents before their children.
    pub modules: Vec<ModuleGroup>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WalkReason {
    /// A dump, or a request in `top`.
    #[default]
    Request,
    /// The trace has attached to the job.
    Start,
    /// The job's loop has begun, so its model exists.
    Loop,
    Growth,
    OutOfMemory,
    /// The job or the trace is ending.
    End,
}

/// Why a heap could not be walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WalkFailure {
    NoPermission,
    Exited,
    NoPython,
    NoTorch,
    UnknownLayout,
    TimedOut,
    /// The interpreter's file could not be read.
    Unreadable(ReadFailure),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceHeap {
    pub device: Device,
    /// The live bytes in the pool's block table. Without one, sizes are those of the storages.
    pub allocated: Option<u64>,
    /// The largest holders, largest first.
    pub holders: Vec<HeapHolder>,
    /// The bytes of the holders that are too small to be listed.
    pub omitted: u64,
    /// The largest blocks, and some of each holder's, largest first.
    pub tensors: Vec<HeapTensor>,
    /// Whether `tensors` has every block that has a role.
    pub has_all_roles: bool,
    /// The bytes by role, for each index into [`HeapWalk::modules`] and for no module.
    pub by_module: Vec<(Option<u32>, RoleBytes)>,
    /// The parameters that are being trained: a size, an index into the modules, and a count.
    pub trained: Vec<(u64, Option<u32>, u64)>,
}

/// The blocks whose paths differ only in their indices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeapHolder {
    pub path: HeapPath,
    pub bytes: u64,
    /// How many tensors the path names.
    pub tensors: u64,
    /// The tensors' dtype and shape, each if they all have the same.
    pub dtype: Option<String>,
    pub shape: Option<Vec<u64>>,
    pub kept_by: Option<KeptBy>,
    /// The part of `bytes` that only the tensors' autograd graphs keep.
    pub graph_bytes: u64,
    /// How much of their storages the tensors use, if they are small views.
    pub view_bytes: Option<u64>,
    /// The outermost `nn.Module` whose parameters, gradients or buffers these are.
    pub model: Option<HeapPath>,
    /// The start of the path that a program can delete.
    pub owner: Option<HeapPath>,
    /// What deleting `owner` and collecting garbage would free on the device.
    pub freed_bytes: Option<u64>,
    /// What must be deleted with `owner` to free all of `bytes`.
    pub also_held_by: Vec<HeapPath>,
}

/// What keeps a holder's memory, where the named tensors alone would not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KeptBy {
    Graph,
    View,
    Cycle,
    NativeCode,
}

/// One block, and the tensor by which it was reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeapTensor {
    pub address: u64,
    pub bytes: u64,
    /// An index into [`DeviceHeap::holders`].
    pub holder: Option<u32>,
    pub dtype: Option<String>,
    pub shape: Option<Vec<u64>>,
    /// Only the largest tensors have their names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<HeapPath>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// The address of the `nn.Module` that a tensor with a role belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<u64>,
}

/// Modules of one class whose names differ only in their indices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModuleGroup {
    /// What follows the parent's path, or else the whole path.
    pub name: HeapPath,
    pub class: String,
    pub parent: Option<u32>,
    pub addresses: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    Parameter,
    Gradient,
    OptimizerState,
    Activation,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoleBytes {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer_state: u64,
    pub activations: u64,
    pub other: u64,
}

/// A Python expression from a root, such as `trainer.history[*]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HeapPath {
    text: String,
    /// The text without the dict keys that may be a user's data, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    redacted: Option<String>,
}

impl HeapPath {
    pub(crate) fn new(text: String, redacted: String) -> Self {
        Self { redacted: (redacted != text).then_some(redacted), text }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn followed_by(&self, rest: &Self) -> Self {
        Self::new(
            self.text.clone() + &rest.text,
            Keys::Folded.text(self) + &Keys::Folded.text(rest),
        )
    }

    /// Folds the dict keys that are not identifiers.
    fn redact(&mut self) {
        if let Some(redacted) = self.redacted.take() {
            self.text = redacted;
        }
    }
}

/// Whether dict keys that are not identifiers are shown. They may be the data of a job's users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    Shown,
    Folded,
}

impl Keys {
    pub fn text(self, path: &HeapPath) -> String {
        path.redacted.as_ref().filter(|_| self == Self::Folded).unwrap_or(&path.text).clone()
    }
}

impl From<&str> for HeapPath {
    fn from(text: &str) -> Self {
        Self { text: text.into(), redacted: None }
    }
}

impl fmt::Display for HeapPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.text)
    }
}

impl HeapWalk {
    pub fn device(&self, device: Device) -> Option<&DeviceHeap> {
        self.devices.iter().find(|it| it.device == device)
    }

    /// Folds the dict keys that are not identifiers, in every path.
    pub(crate) fn redact(&mut self) {
        for DeviceHeap { holders, tensors, .. } in &mut self.devices {
            for HeapHolder { path, model, owner, also_held_by, .. } in holders {
                [path]
                    .into_iter()
                    .chain(model)
                    .chain(owner)
                    .chain(also_held_by)
                    .for_each(HeapPath::redact);
            }
            tensors.iter_mut().flat_map(|it| &mut it.name).for_each(HeapPath::redact);
        }
        self.modules.iter_mut().for_each(|it| it.name.redact());
    }
}

impl DeviceHeap {
    pub(crate) const MAX_HOLDERS: usize = 1000;

    pub(crate) fn empty(device: Device) -> Self {
        let (allocated, holders, omitted, tensors, has_all_roles, by_module, trained) =
            Default::default();
        Self { device, allocated, holders, omitted, tensors, has_all_roles, by_module, trained }
    }

    pub fn explained(&self) -> u64 {
        total(self.holders.iter().map(|it| it.bytes).chain([self.omitted]))
    }
}

impl HeapHolder {
    /// The name under which a model's many holders count as one.
    pub fn group(&self) -> &HeapPath {
        self.model.as_ref().unwrap_or(&self.path)
    }
}

impl RoleBytes {
    pub(crate) fn add(&mut self, role: Role, bytes: u64) {
        let sum = match role {
            Role::Parameter => &mut self.parameters,
            Role::Gradient => &mut self.gradients,
            Role::OptimizerState => &mut self.optimizer_state,
            Role::Activation => &mut self.activations,
            Role::Other => &mut self.other,
        };
        *sum = sum.saturating_add(bytes);
    }

    pub(crate) fn add_all(&mut self, more: &Self) {
        self.add(Role::Parameter, more.parameters);
        self.add(Role::Gradient, more.gradients);
        self.add(Role::OptimizerState, more.optimizer_state);
        self.add(Role::Activation, more.activations);
        self.add(Role::Other, more.other);
    }

    pub fn total(&self) -> u64 {
        total([self.parameters, self.gradients, self.optimizer_state, self.activations, self.other])
    }
}

impl WalkFailure {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoPermission => PoolReadError::NoPermission.reason(),
            Self::Exited => "the process ended before its heap was read",
            Self::NoPython => "the process has no CPython 3.9 to 3.15 with the GIL",
            Self::NoTorch => "the process has not imported PyTorch",
            Self::UnknownLayout => {
                "this build of Python or PyTorch lays out its objects in a new way"
            }
            Self::TimedOut => "reading the heap timed out",
            Self::Unreadable(cause) => cause.reason(),
        }
    }
}
