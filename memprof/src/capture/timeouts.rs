//! Says what a read that timed out has cost.

use crate::host::job_timeout::JobResource;
use crate::model::Fact;

pub fn timeout_note(resource: JobResource) -> Fact {
    let (what, cost) = match resource {
        JobResource::Process => {
            ("Its memory or its libraries", "its figures may be stale or missing")
        }
        JobResource::SourceFiles => ("Its source files", "some call sites lack their text"),
        JobResource::Symbols => ("Its symbols", "some native stacks are cut short"),
    };
    let seconds = resource.timeout().as_secs();
    let text = format!(
        "{what} could not be read within {seconds} s, so {cost}. Check for a file system that hangs, such as NFS."
    );
    Fact::Note { text }
}
