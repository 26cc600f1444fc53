//! Makes SQLite write a commit's new pages before it changes the old ones that point to them.
//!
//! SQLite normally writes in ascending order, and trusts a journal to undo a torn commit. A
//! recording must open without one, and in that order a kill could leave a table's root pointing at
//! nothing. The state, which says how many events a reader must find, goes last of all.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};

use anyhow::{Context as _, Result};
use rusqlite::Connection;
use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods};

/// The page of the `state` table, counted from 1 as SQLite does.
const STATE_PAGE: i64 = 2;
/// The first byte of an interior page of a table, and where that page names its last child.
const INTERIOR_PAGE: u8 = 5;
const LAST_CHILD: Range<usize> = 8..12;

/// The patch on a connection's file. It must be dropped after the connection.
pub(super) struct WriteOrder(NonNull<State>);

// SAFETY: only the connection's calls touch the state, and the two move together.
unsafe impl Send for WriteOrder {}

/// The file's methods point at this, which is how the callbacks find it.
#[repr(C)]
struct State {
    patched: sqlite3_io_methods,
    original: sqlite3_io_methods,
    /// The file's size when the commit began.
    old_size: Option<i64>,
    /// The writes to pages that already existed, by offset.
    deferred: BTreeMap<i64, Vec<u8>>,
    #[cfg(test)]
    after_write: Box<dyn FnMut()>,
}

impl WriteOrder {
    pub fn install(database: &Connection) -> Result<Self> {
        // Without spills, pages are written only at a commit, and none is read back before its end.
        database.execute_batch("PRAGMA cache_spill = OFF")?;
        let mut file: *mut sqlite3_file = ptr::null_mut();
        // SAFETY: this request stores the database's file, which lives as long as the connection.
        let file = unsafe {
            ffi::sqlite3_file_control(
                database.handle(),
                c"main".as_ptr(),
                ffi::SQLITE_FCNTL_FILE_POINTER,
                (&raw mut file).cast(),
            );
            file.as_mut().context("SQLite has no file")?
        };
        // SAFETY: an open file's methods are static.
        let original = *unsafe { file.pMethods.as_ref() }.context("SQLite's file is closed")?;
        let state = NonNull::from(Box::leak(Box::new(State {
            patched: sqlite3_io_methods {
                xWrite: Some(write),
                xFileControl: Some(control),
                ..original
            },
            original,
            old_size: None,
            deferred: BTreeMap::new(),
            #[cfg(test)]
            after_write: Box::new(|| ()),
        })));
        file.pMethods = state.as_ptr().cast();
        Ok(Self(state))
    }

    #[cfg(test)]
    pub fn after_each_write(&mut self, observer: impl FnMut() + 'static) {
        // SAFETY: no call into SQLite is in progress.
        unsafe { self.0.as_mut() }.after_write = Box::new(observer);
    }
}

impl Drop for WriteOrder {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the connection that used it is closed.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl State {
    /// # Safety
    ///
    /// `file` has been through [`WriteOrder::install`], and SQLite is calling one of its methods.
    unsafe fn of<'a>(file: *mut sqlite3_file) -> &'a mut Self {
        // SAFETY: the caller guarantees it.
        unsafe { &mut *(*file).pMethods.cast_mut().cast() }
    }

    /// Sorts the old pages so that every earlier row stays reachable after each write.
    ///
    /// They go in ascending order, which starts with the file's length. But a page that hands
    /// children to its right sibling must wait for that sibling, so those follow in reverse.
    fn rank(&self, file: *mut sqlite3_file, page: &[u8], offset: i64) -> (u8, i64) {
        if offset == (STATE_PAGE - 1) * page.len() as i64 {
            return (2, 0);
        }
        let mut old = [0_u8; LAST_CHILD.end];
        if page.first() == Some(&INTERIOR_PAGE) {
            // SAFETY: the method is this file's own, and `old` has that many bytes.
            self.original.xRead.map(|read| unsafe {
                read(file, old.as_mut_ptr().cast(), old.len() as c_int, offset)
            });
        }
        // Page numbers are big-endian, and rise from left to right in a table that only grows.
        let hands_over = old[0] == INTERIOR_PAGE && page.get(LAST_CHILD) < old.get(LAST_CHILD);
        if hands_over { (1, -offset) } else { (0, offset) }
    }

    fn write_now(&mut self, file: *mut sqlite3_file, page: &[u8], offset: i64) -> c_int {
        // SAFETY: the method is this file's own.
        let status = self.original.xWrite.map_or(ffi::SQLITE_IOERR, |write| unsafe {
            write(file, page.as_ptr().cast(), page.len() as c_int, offset)
        });
        #[cfg(test)]
        (self.after_write)();
        status
    }
}

unsafe extern "C" fn write(
    file: *mut sqlite3_file,
    bytes: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: SQLite passes the patched file, and `length` readable bytes.
    let (state, page) = unsafe {
        (State::of(file), std::slice::from_raw_parts(bytes.cast::<u8>(), length as usize))
    };
    let old_size = *state.old_size.get_or_insert_with(|| {
        let mut size = 0;
        // SAFETY: the method is this file's own. If it fails, no page counts as old.
        state.original.xFileSize.map(|measure| unsafe { measure(file, &raw mut size) });
        size
    });
    if offset >= old_size {
        return state.write_now(file, page, offset);
    }
    state.deferred.insert(offset, page.to_vec());
    ffi::SQLITE_OK
}

/// SQLite asks for a sync once it has written a whole commit, or undone one.
unsafe extern "C" fn control(
    file: *mut sqlite3_file,
    request: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: SQLite passes the patched file.
    let state = unsafe { State::of(file) };
    if request == ffi::SQLITE_FCNTL_SYNC {
        state.old_size = None;
        let mut pages = Vec::from_iter(std::mem::take(&mut state.deferred));
        pages.sort_by_cached_key(|(offset, page)| state.rank(file, page, *offset));
        for (offset, page) in pages {
            let status = state.write_now(file, &page, offset);
            if status != ffi::SQLITE_OK {
                return status;
            }
        }
    }
    // SAFETY: the method is this file's own, and the arguments are SQLite's.
    state
        .original
        .xFileControl
        .map_or(ffi::SQLITE_NOTFOUND, |control| unsafe { control(file, request, argument) })
}
