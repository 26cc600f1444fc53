//! An open file of a job, which is closed without waiting for its file system.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::thread;

/// A close can wait for the file's server, so it gets a thread of its own.
pub struct JobFile(ManuallyDrop<File>);

impl From<File> for JobFile {
    fn from(file: File) -> Self {
        Self(ManuallyDrop::new(file))
    }
}

impl Deref for JobFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for JobFile {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let file = unsafe { ManuallyDrop::take(&mut self.0) };
        let _ = thread::Builder::new().name("job-closer".into()).spawn(move || drop(file));
    }
}
