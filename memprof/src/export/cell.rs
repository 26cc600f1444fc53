//! A job's text as a CSV cell.

/// Escapes what would drive a terminal that prints the file, or run as a spreadsheet's formula.
pub(super) fn cell(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with('\t');
    let mut cell = String::from(if is_formula { "'" } else { "" });
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        // A spreadsheet saves its cells as XML.
        let breaks_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
        if c.is_control() && c != '\t' || reorders_text || breaks_xml {
            cell.extend(c.escape_default());
        } else {
            cell.push(c);
        }
    }
    cell
}
