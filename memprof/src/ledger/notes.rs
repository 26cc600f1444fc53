//! Notes on what could not be measured.

/// An agent runs for months, and a note may name a time or a path.
const MAX_NOTES: usize = 256;
const MORE_NOTES: &str = "Further notes are left out.";

/// Adds `text` unless it is there already.
pub(super) fn add_note(notes: &mut Vec<String>, text: &str) {
    let text = if notes.len() < MAX_NOTES { text } else { MORE_NOTES };
    if !notes.iter().any(|note| note == text) {
        notes.push(text.to_owned());
    }
}
