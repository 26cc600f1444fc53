//! A Rust program that allocates through the driver.

unsafe extern "C" {
    fn cuInit(flags: u32) -> i32;
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) -> i32;
    fn cuCtxSetCurrent(context: usize) -> i32;
    fn cuMemAlloc_v2(pointer: *mut u64, size: usize) -> i32;
}

#[inline(never)]
fn load_weights() {
    assert_eq!(unsafe { cuMemAlloc_v2(&mut 0, 5000) }, 0); // weights
}

fn main() {
    let mut context = 0;
    unsafe { assert_eq!(cuInit(0) + cuDevicePrimaryCtxRetain(&mut context, 0), 0) };
    unsafe { assert_eq!(cuCtxSetCurrent(context), 0) };
    load_weights();
}
