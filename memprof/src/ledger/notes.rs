//! Notes on what could not be measured.

/// Adds `text` unless it is there already.
pub(super) fn add_note(notes: &mut Vec<String>, text: &str) {
    if !notes.iter().any(|note| note == text) {
        notes.push(text.to_owned());
    }
}
