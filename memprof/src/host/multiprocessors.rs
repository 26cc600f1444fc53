//! How many multiprocessors each NVIDIA GPU has. NVML does not say, so this asks the CUDA driver.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::mpsc;
use std::time::Duration;

use libloading::Library;

/// `CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT`.
const MULTIPROCESSOR_COUNT: c_int = 16;
const MAX_GPUS: c_int = 256;
const TIMEOUT: Duration = Duration::from_secs(8);

/// The counts of the GPUs that CUDA shows to this process.
pub(crate) struct Multiprocessors(BTreeMap<u128, u32>);

impl Multiprocessors {
    /// It opens no context, so it takes no GPU memory.
    pub fn read() -> Self {
        let (sender, counts) = mpsc::channel();
        let _ =
            std::thread::Builder::new().name("driver".into()).spawn(move || sender.send(query()));
        Self(counts.recv_timeout(TIMEOUT).ok().flatten().unwrap_or_default())
    }

    /// `uuid` is NVML's, as in `GPU-8f3e0c1a-…`.
    pub fn of(&self, uuid: &str) -> Option<u32> {
        let digits = uuid.split_once('-')?.1.replace('-', "");
        self.0.get(&u128::from_str_radix(&digits, 16).ok()?).copied()
    }
}

fn query() -> Option<BTreeMap<u128, u32>> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
    type GetUuid = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;
    type GetAttribute = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    // SAFETY: the signatures are those of `cuda.h`, each pointer is to a live local, and the library
    // is never unloaded, since it starts threads.
    unsafe {
        let cuda: &Library = Box::leak(Box::new(Library::new("libcuda.so.1").ok()?));
        (cuda.get::<Init>(b"cuInit").ok()?(0) == 0).then_some(())?;
        let get = cuda.get::<Get>(b"cuDeviceGet").ok()?;
        let get_uuid = cuda.get::<GetUuid>(b"cuDeviceGetUuid_v2").ok()?;
        let get_attribute = cuda.get::<GetAttribute>(b"cuDeviceGetAttribute").ok()?;
        let read = |ordinal| {
            let (mut device, mut uuid, mut count) = (0, [0; 16], 0);
            let is_read = get(&mut device, ordinal) == 0
                && get_uuid(&mut uuid, device) == 0
                && get_attribute(&mut count, MULTIPROCESSOR_COUNT, device) == 0;
            is_read.then_some((u128::from_be_bytes(uuid), count as u32))
        };
        Some((0..MAX_GPUS).map_while(read).collect())
    }
}
