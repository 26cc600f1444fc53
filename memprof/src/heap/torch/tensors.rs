//! Tensors and storages (`c10/core/TensorImpl.h` and `StorageImpl.h`), and their Python objects.

use std::cell::OnceCell;

use super::classes::Classes;
use crate::heap::python::{Python, Shape};
use crate::heap::reference::{Kind, Label, References};
use crate::model::Device;

/// `intrusive_ptr_target`'s count is in the low half of this word.
const REFERENCE_COUNT: u64 = 8;
/// `kHasPyObject`: with it, the C++ object keeps its Python object alive while others refer to it.
const HAS_PY_OBJECT: u64 = 1 << 63;
/// Without that flag, the low bit of the pointer to the Python object says who owns whom.
const OWNS_PY_OBJECT: u64 = 1;
/// Where a `THPVariable` or a `THPStorage` may have its C++ object.
const WRAPPED_OFFSETS: [u64; 2] = [16, 24];
/// Where the first field may be, after one or two words of reference counts.
const FIRST_FIELD_OFFSETS: [u64; 2] = [16, 24];
const MAX_SLOT_OFFSET: u64 = 112;

// These count from `SizesAndStrides`, which begins with the number of dimensions.
const INLINE_DIMENSIONS: u64 = 5;
const MAX_DIMENSIONS: u64 = 64;
const NUMEL: u64 = 96;
const DTYPE: u64 = 104;
pub(super) const END_OF_SIZES: u64 = 112;

// These count from a storage's `DataPtr`: the data, the deleter, its context, and the device.
pub const DATA_CONTEXT: u64 = 16;
const DATA_DEVICE: u64 = 24;
const STORAGE_BYTES: u64 = 32;
/// `c10::DeviceType`. ROCm builds say CUDA, or in places HIP.
const CPU: u8 = 0;
const GPUS: [u8; 2] = [1, 6];

/// Names and item sizes, in the order of `c10::ScalarType`.
#[rustfmt::skip]
const DTYPES: &[(&str, u64)] = &[
    ("uint8", 1), ("int8", 1), ("int16", 2), ("int32", 4), ("int64", 8), ("float16", 2),
    ("float32", 4), ("float64", 8), ("complex32", 4), ("complex64", 8), ("complex128", 16),
    ("bool", 1), ("qint8", 1), ("quint8", 1), ("qint32", 4), ("bfloat16", 2), ("quint4x2", 1),
    ("quint2x4", 1), ("bits1x8", 1), ("bits2x4", 1), ("bits4x2", 1), ("bits8", 1), ("bits16", 2),
    ("float8_e5m2", 1), ("float8_e4m3fn", 1), ("float8_e5m2fnuz", 1), ("float8_e4m3fnuz", 1),
    ("uint16", 2), ("uint32", 4), ("uint64", 8), ("uint1", 1), ("uint2", 1), ("uint3", 1),
    ("uint4", 1), ("uint5", 1), ("uint6", 1), ("uint7", 1), ("int1", 1), ("int2", 1), ("int3", 1),
    ("int4", 1), ("int5", 1), ("int6", 1), ("int7", 1), ("float8_e8m0fnu", 1),
    ("float4_e2m1fn_x2", 1),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub dtype: Option<&'static str>,
    pub shape: Vec<u64>,
    /// The size of its elements together.
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageInfo {
    pub device: Device,
    pub address: u64,
    pub bytes: u64,
    /// The memory is an allocator's block, and not borrowed, as from a NumPy array.
    pub owns_data: bool,
}

pub struct Tensors<'a> {
    pub classes: &'a Classes<'a>,
    pub python: &'a Python<'a>,
    /// The offset of a tensor's storage, which is also that of a storage's `DataPtr`.
    first_field: OnceCell<u64>,
    sizes_offset: OnceCell<u64>,
}

impl<'a> Tensors<'a> {
    pub fn new(classes: &'a Classes<'a>, python: &'a Python<'a>) -> Self {
        Self { classes, python, first_field: OnceCell::new(), sizes_offset: OnceCell::new() }
    }

    fn word(&self, object: u64, offset: u64) -> u64 {
        self.classes.pages.word(object, offset)
    }

    pub fn reference_count(&self, object: u64) -> u32 {
        self.word(object, REFERENCE_COUNT) as u32
    }

    /// Whether a tensor has shown where its storage is.
    pub fn has_layout(&self) -> bool {
        self.first_field.get().is_some()
    }

    /// The C++ tensor or storage that a Python object stands for.
    pub fn wrapped(&self, object: u64, kind: Kind) -> Option<u64> {
        WRAPPED_OFFSETS.into_iter().find_map(|offset| self.classes.field(object, offset, kind))
    }

    /// From a Python tensor or storage to its C++ object, unless that is the owner.
    pub fn wrapper_references(&self, object: u64, kind: Kind, out: &mut References) {
        let Some(wrapped) = self.wrapped(object, kind) else { return };
        if self.wrapper_slot(wrapped, kind) != Some(object | OWNS_PY_OBJECT) {
            out.add(Label::Hidden, kind, wrapped);
        }
    }

    /// From a C++ tensor or storage to its Python object, if it keeps that alive.
    pub fn back_reference(&self, object: u64, kind: Kind, out: &mut References) {
        let Some(slot) = self.wrapper_slot(object, kind) else { return };
        if slot & OWNS_PY_OBJECT != 0 || self.shares_wrapper(object) {
            out.python(Label::Wrapper, slot & !OWNS_PY_OBJECT);
        }
    }

    /// Whether `object` has a reference of its own to its Python object, as others refer to it too.
    pub(super) fn shares_wrapper(&self, object: u64) -> bool {
        let counts = self.word(object, REFERENCE_COUNT);
        counts & HAS_PY_OBJECT != 0 && counts as u32 > 1
    }

    /// The word of `object` whose Python object points back to it.
    fn wrapper_slot(&self, object: u64, kind: Kind) -> Option<u64> {
        // A storage's first words point to its data, which must not be read.
        let (shape, first) = match kind {
            Kind::Tensor => (Shape::Tensor, 40),
            _ => (Shape::Storage, *self.first_field.get()? + STORAGE_BYTES + 8),
        };
        let words = (first..MAX_SLOT_OFFSET).step_by(8).map(|offset| self.word(object, offset));
        words.into_iter().find(|&word| {
            let wrapper = word & !OWNS_PY_OBJECT;
            WRAPPED_OFFSETS.iter().any(|&offset| self.word(wrapper, offset) == object)
                && self.python.shape_of(wrapper) == Some(shape)
        })
    }

    pub fn storage(&self, tensor: u64) -> Option<u64> {
        let at = |offset| self.classes.field(tensor, offset, Kind::Storage);
        if let Some(&offset) = self.first_field.get() {
            return at(offset);
        }
        let offset = FIRST_FIELD_OFFSETS.into_iter().find(|&offset| at(offset).is_some())?;
        at(*self.first_field.get_or_init(|| offset))
    }

    /// A tensor's `AutogradMeta`, which follows its storage.
    pub(super) fn autograd_meta(&self, tensor: u64) -> Option<u64> {
        let meta = self.word(tensor, self.first_field.get()? + 8);
        self.classes.of(meta)?.is("AutogradMeta").then_some(meta)
    }

    pub(super) fn sizes_offset(&self, tensor: u64) -> Option<u64> {
        if let Some(&known) = self.sizes_offset.get() {
            return Some(known);
        }
        let fits = |offset| Some((offset, self.shape_at(tensor, offset)?));
        let (offset, shape) = (48..MAX_SLOT_OFFSET).step_by(8).find_map(fits)?;
        // Zeros and ones agree too easily to settle it for all tensors.
        if shape.iter().all(|&size| size > 0) && shape.iter().any(|&size| size > 1) {
            self.sizes_offset.get_or_init(|| offset);
        }
        Some(offset)
    }

    /// The sizes at `offset`, if their product is the number of elements.
    fn shape_at(&self, tensor: u64, offset: u64) -> Option<Vec<u64>> {
        let count = Some(self.word(tensor, offset)).filter(|&it| it <= MAX_DIMENSIONS)?;
        let inline = tensor + offset + 8;
        let sizes = if count > INLINE_DIMENSIONS { self.word(inline, 0) } else { inline };
        let shape = self.classes.pages.words(sizes, count);
        let product = shape.iter().try_fold(1_u64, |product, &size| product.checked_mul(size))?;
        (product == self.word(tensor, offset + NUMEL)).then_some(shape)
    }

    pub fn tensor_info(&self, tensor: u64) -> Option<TensorInfo> {
        let offset = self.sizes_offset(tensor)?;
        let shape = self.shape_at(tensor, offset)?;
        let number = self.word(tensor, offset + DTYPE) as u16;
        let (dtype, item_size) = DTYPES.get(usize::from(number)).copied().unzip();
        let bytes = item_size.map(|size| size.saturating_mul(self.word(tensor, offset + NUMEL)));
        Some(TensorInfo { dtype, shape, bytes })
    }

    /// `None` for a storage that has no memory, or has it on another kind of device.
    pub fn storage_info(&self, storage: u64) -> Option<StorageInfo> {
        let field = |offset| self.word(storage + self.first_field.get()?, offset).into();
        let (address, bytes): (u64, u64) = Option::zip(field(0), field(STORAGE_BYTES))?;
        let device = match field(DATA_DEVICE)?.to_le_bytes() {
            [CPU, ..] => Device::Cpu,
            [kind, ordinal @ ..=127, ..] if GPUS.contains(&kind) => Device::Gpu(ordinal),
            _ => return None,
        };
        let owns_data = field(DATA_CONTEXT) == Some(address);
        let is_plausible = (1..1 << 56).contains(&address) && (1..1 << 44).contains(&bytes);
        is_plausible.then_some(StorageInfo { device, address, bytes, owns_data })
    }
}
